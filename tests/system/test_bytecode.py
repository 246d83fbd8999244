"""Each function has a test that bears its name, so a failure says what a new version of Python has changed."""

import inspect
import re
import types

from headrace.system import bytecode
from tests.support import ROOT


def code(body):
    namespace = {}
    exec(f"def function(x):\n    {body}", namespace)
    return namespace["function"].__code__


def test_every_function_has_a_test():
    ours = [name for name, each in vars(bytecode).items() if callable(each) and inspect.getmodule(each) is bytecode]
    assert [name for name in ours if name[0].islower() and f"test_{name}" not in globals()] == []


def test_no_other_file_reads_instructions():
    texts = {path: path.read_text() for path in (ROOT / "src").rglob("*.py")}
    readers = [path for path, text in texts.items() if re.search(r"^(import|from) dis\b", text, re.MULTILINE)]
    assert [path.name for path in readers] == ["bytecode.py"]


def test_names_in():
    names = bytecode.names_in(code("global n; n = np.random.rand(); config.size += 1; cache[x] = 1; list(labels)"))
    assert names.globals == ("cache", "config", "labels", "list", "n", "np")
    assert ("np", "random", "rand") in names.chains
    assert (names.rebound, names.modified, names.iterated) == ({"n"}, {("config",)}, {"labels"})
    assert names.written >= {"cache", "config"}


def test_names_given_to():
    body = code("os.environ['A'], os.environ.get('B'), os.getenv(x), sys.argv[1]")
    assert list(bytecode.names_given_to(body, "environ", "getenv", "argv")) == ["A", "B", None, 1]


def test_keys_looked_up():
    assert list(bytecode.keys_looked_up(code("x['A'], x.get('B'), print('C')"))) == ["A", "B"]


def test_packages_imported():
    assert bytecode.packages_imported(code("import a.b; from c.d import e; from . import f")) == {"a", "c"}


def test_imports_in():
    assert list(bytecode.imports_in(code("import a.b; from ..c import d, e"))) == [("a.b", 0, ()), ("c", 2, ("d", "e"))]


def test_globals_loaded():
    assert bytecode.globals_loaded(code("return [scale * each for each in len(x).real]")) == {"len", "scale"}


def test_attributes_loaded():
    assert bytecode.attributes_loaded(code("from a import b; x.c.d(); x.e = 1")) == {"b", "c", "d"}


def test_modules_used_whole():
    scope = {name: types.ModuleType(name) for name in ("whole", "part", "library")}
    body = code("getattr(whole, x), part.scale, print(library)")
    assert list(bytecode.modules_used_whole(body, scope, lambda each: each is not scope["library"])) == [scope["whole"]]


def test_texts_in():
    assert set(bytecode.texts_in(code("return x.path in ('a', 'b')"))) >= {("path", False), ("a", True), ("b", True)}


def test_path_templates_in():
    for text in ("f'{root}/images/{x}.png'", "root + '/images/%d.png' % x"):
        assert list(bytecode.path_templates_in(code(f"return {text}"))) == [("root", "/images/*.png")]


def test_operations_of():
    assert {"scale", 2.5} <= {operand for _, operand in bytecode.operations_of(code("return lambda: scale * 2.5"))}


def test_bytecode_of():
    bodies = ("x(lambda: 2)", "x( lambda:2 )", "x(lambda: 3)")
    first, again, other = (bytecode.bytecode_of(code(body)) for body in bodies)
    assert first == again != other


def test_shape_of():
    first, moved, other = (bytecode.shape_of(code(body)) for body in ("x and y()", "\n\n    x  and y()", "x or y()"))
    assert first == moved != other
