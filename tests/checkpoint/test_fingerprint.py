"""What counts as a change to a user's function."""

import functools
import runpy

import numpy as np
import pytest

from headrace.checkpoint.fingerprints.digests import CodeIdentity
from tests.support import python

SCRIPT = '''
import functools, threading
import numpy as np

SCALE, UNUSED = 2, 0
WEIGHTS = np.arange(3)

def helper(x, offset=1):
    return x + offset if x else helper(1)

class Stage:
    def __init__(self, power):
        self.power, self.lock = power, threading.Lock()
    def __call__(self, x):
        return x ** self.power

def make(limit):
    stage, other, first = Stage(3), (lambda x: x - 5), (lambda x: x - 6)
    def function(x, axis):
        """Words."""
        return [np.minimum(stage(helper(y)) * SCALE * WEIGHTS, limit) for y in first(x)]
    return function

job = functools.partial(make(100), axis=0)
'''


def digest_of(text, path):
    path.write_text(text)
    identity = CodeIdentity(runpy.run_path(str(path))["job"])
    assert not identity.without_source
    return identity.digest


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("Words.", "Other words.", False),
        ("import numpy as np", "# A comment\n\nimport numpy as np", False),
        ("* SCALE *", "*(SCALE)   *", False),
        ("2, 0", "2, 1", False),
        ("x - 5", "x - 7", False),
        ("x - 6", "x - 7", True),
        ("2, 0", "3, 0", True),
        ("arange(3)", "arange(1, 4)", True),
        ("x + offset", "x - offset", True),
        ("offset=1", "offset=2", True),
        ("Stage(3)", "Stage(4)", True),
        ("** self", "* self", True),
        ("minimum", "maximum", True),
        ("make(100)", "make(101)", True),
        ("axis=0", "axis=1", True),
    ],
)
def test_only_what_can_change_a_result_changes_the_digest(tmp_path, old, new, changed):
    assert old in SCRIPT
    assert (digest_of(SCRIPT, tmp_path / "a.py") != digest_of(SCRIPT.replace(old, new), tmp_path / "b.py")) == changed


def test_code_with_no_source_has_the_same_digest_in_every_process_and_says_so():
    code = """
from headrace.checkpoint.fingerprints.digests import CodeIdentity
names = set("abcdefg")
identity = CodeIdentity(lambda x: [y * {} for y in x if y in names or y in {{"p", "q", "r"}}])
print(identity.digest)"""
    assert python(code.format(2)) == python(code.format(2)) != python(code.format(3))
    assert CodeIdentity(eval("lambda x: x")).without_source == ["<lambda>"]


@pytest.mark.parametrize(
    "definition",
    [
        "import lab.steps\njob = lambda x: lab.steps.scale(x)",
        "def job(x):\n    from lab.steps import scale\n    return scale(x)",
        "def job(x):\n    from lab import steps\n    return steps.scale(x)",
        pytest.param(
            "def job(x):\n" + "".join(f"    x += {n}\n" for n in range(300)) + "    from lab.steps import scale",
            id="after more constants than a byte can number",
        ),
    ],
)
def test_a_change_in_the_users_own_package_is_noticed_however_it_is_imported(tmp_path, definition):
    (tmp_path / "lab").mkdir()
    (tmp_path / "script.py").write_text(definition)
    code = "import script, headrace.checkpoint.fingerprints.digests as f; print(f.CodeIdentity(script.job).digest)"
    digests = []
    for factor in ("2", "2  # twice", "30"):
        (tmp_path / "lab" / "steps.py").write_text(f"def scale(x):\n    return x * {factor}\n")
        digests.append(python(code, cwd=tmp_path))
    assert digests[0] == digests[1] != digests[2]


class Scaled:
    def __init__(self, factor):
        self.factor = factor
        functools.update_wrapper(self, len)


def with_attribute(value):
    def function():
        return function.factor

    function.factor = value
    return function


@pytest.mark.parametrize("make", [Scaled, with_attribute, lambda n: np.ma.array([1, 2, 3], mask=np.arange(3) == n)])
def test_a_wrappers_state_a_functions_attributes_and_a_mask_all_count(make):
    assert CodeIdentity(make(1)).digest == CodeIdentity(make(1)).digest != CodeIdentity(make(2)).digest
