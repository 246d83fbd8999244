"""The parts from which the campaign of loops builds functions. Each sets `v` from the item's number `n`.

In their code, `X` becomes a name of the part's own, `LATE` an item's number, and `pause()` lets other threads run.
"""

from typing import NamedTuple


class Part(NamedTuple):
    setup: str  # At the top of the module.
    body: str
    script: str = ""  # What the script does to the module `m` after importing it.


_SCALER = "class XC:\n    k = 1\n    def __call__(self, n): return n * self.k\nX = XC()"
_MODES = """\
class XC:
    mode = 0
    def __init__(self): self.mode = 0
    def run(self, n, mode):
        self.mode = mode
        pause()
        result, self.mode = n + self.mode, 0
        return result
X = XC()"""
_FILE = "X = open('../numbers.txt')"  # Each line has its own number, in four digits.

STATELESS = {
    "a constant": Part("X = 7", "v = n * X"),
    "a table": Part("X = {i: i * i for i in range(50)}", "v = X[n % 50]"),
    "a long list": Part("X = list(range(3000))", "v = X[n]"),
    "an array": Part("X = np.arange(20_000)", "v = int(X[n : n + 5].sum())"),
    "a pattern": Part("X = re.compile('[1-3]')", "v = len(X.findall(str(n)))"),
    "a logger and a lock": Part("X = logging.getLogger('X'), threading.Lock()", "with X[1]: X[0].debug(v := n)"),
    "a cached function": Part("@functools.cache\ndef X(n): return n + 1", "v = X(n % 7)"),
    "a memo": Part("X = {}", "v = X.setdefault(n % 5, n % 5 * 3)"),
    "a lazy global": Part("X = None\ndef Xget():\n    global X\n    X = X or [4]\n    return X", "v = Xget()[0]"),
    "a global that the script sets": Part("X = 1", "v = n * X", "m.X = 5"),
    "an array that the script fills": Part("X = np.zeros(5000, int)", "v = int(X[4321])", "m.X[4321] = 9"),
    "an object that the script sets": Part(_SCALER, "v = X(n)", "m.X.k = 3"),
    "a class that the script sets": Part(_SCALER, "v = X(n)", "m.XC.k = 4"),
    "a cached object that the script sets": Part("@functools.cache\ndef X(): return [1]", "v = X()[0]", "m.X()[0] = 6"),
    "a cached model": Part("@functools.cache\ndef X(): return np.arange(9)", "v = int(X()[n % 9])"),
    "a set's order": Part("X = set('abcdefg') - {'b'}", "v = list(X).index('a')"),
    "a function that the script replaces": Part("def X(n): return n", "v = X(n)", "m.X = lambda n: -n"),
    "a registry that the script fills": Part("X = []", "v = sum(f(n) for f in X)", "m.X += [abs, lambda n: 2]"),
    "a scratch array": Part("X = np.zeros(4, int)", "X[:] = n; pause(); v = int(X.sum())"),
    "a scratch list that is left empty": Part("X = []", "X.append(n); pause(); v = sum(X); X.clear()"),
    "a mode that is put back": Part(_MODES, "v = X.run(n, n % 2 * 1000)"),
    "a file that is sought": Part(_FILE, "X.seek(5 * n); pause(); v = int(X.read(4))"),
    "a cursor": Part("X = sqlite3.connect(':memory:').cursor()", "X.execute('select ?', [n]); pause(); v, = next(X)"),
}
STATEFUL = {
    "a global counter": Part("X = 0\ndef Xup():\n    global X\n    X += 1\n    return X", "v = Xup()"),
    "a closure's total": Part(
        "def Xmake(t=0):\n    def add(n):\n        nonlocal t\n        t += n\n        return t\n    return add\n"
        "X = Xmake()",
        "v = X(n)",
    ),
    "a set of those seen": Part("X = set()", "v = n % 37 in X; X.add(n % 37)"),
    "a running sum": Part("X = np.zeros(3000, int)", "X[2001] += n; v = int(X[2001])"),
    "a default argument": Part("def X(n, past=[]):\n    past.append(n)\n    return len(past)", "v = X(n)"),
    "a class attribute": Part("class X: calls = 0", "X.calls += 1; v = X.calls"),
    "a function's attribute": Part("def X(): pass\nX.last = 0", "v, X.last = X.last, n"),
    "a slot": Part("class XC: __slots__ = ('last',)\nX = XC(); X.last = 0", "v, X.last = X.last, n"),
    "a namespace": Part("X = types.SimpleNamespace(a=[{'b': 0}])", "X.a[0]['b'] += 2; v = X.a[0]['b']"),
    "a count": Part("X = itertools.count()", "v = next(X)"),
    "a list's iterator": Part("X = iter(list(range(9999, 0, -1)))", "v = next(X)"),
    "a generator": Part("X = (i * i for i in itertools.count())", "v = next(X)"),
    "a bound method": Part("X = list(range(9999)).pop", "v = X()"),
    "Python's generator": Part("X = random.Random(3)", "v = X.randrange(99)"),
    "NumPy's generator": Part("X = np.random.default_rng(3)", "v = int(X.integers(99))"),
    "a window": Part("X = collections.deque(maxlen=3)", "X.append(n); v = sum(X)"),
    "a vocabulary": Part("X = collections.defaultdict(itertools.count().__next__)", "v = X[n * 7 % 101]"),
    "a queue": Part("X = queue.Queue()", "X.put(n); v = X.qsize()"),
    "a hash": Part("X = hashlib.md5()", "X.update(b'%d' % n); v = X.hexdigest()[:4]"),
    "a buffer": Part("X = io.StringIO()", "X.write('a'); v = X.tell()"),
    "a file that is read on": Part(_FILE, "v = int(X.readline())"),
    "a cached list": Part("@functools.cache\ndef X(): return []", "X().append(n); v = len(X())"),
    "a late flag": Part("X = {'on': False}", "X['on'] |= n == LATE; v = X['on']"),
    "a late counter": Part("X = bytearray(1)", "X[0] = (X[0] + (n >= LATE)) % 256; v = X[0]"),
    "a late change to a long list": Part("X = [0] * 2000", "X[1234] += n == LATE; v = X[1234]"),
    "a flag that is put back later": Part("X = [False]", "X[0] ^= n in (LATE, LATE + 9); v = X[0]"),
    "a rare maximum": Part("X = np.zeros(1)", "X[0] = max(X[0], n // 40); v = int(X[0])"),
}
PARTS = STATELESS | STATEFUL

# What an item costs, which is what the tuner goes by.
LOADS = {
    "nothing": "pass",
    "waiting": "time.sleep(0.003)",
    "native work": "hashlib.sha256(BLOCK)",
    "Python work": "sum(range(400_000))",
}
# How a function hands on `values`, the list of what its parts gave. `item` is a dict with `n` and the list `log`.
RESULTS = {
    "a new dict": ("", "return {'n': n, 'log': item['log'] + values}"),
    "its changed input": ("", "item['log'] += values; return item"),
    "one buffer": ("X = {}", "X.update(n=n, log=item['log'] + values); return X"),
    "a shared constant": ("X = [1]", "return {'n': n, 'log': item['log'] + values, 'extra': X}"),
}
