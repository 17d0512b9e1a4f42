"""A changed attack never resumes stale records, and an unchanged one always resumes."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import indent

import pytest
from toys import labelled, linear, run, value

from brittle import BrittleError
from brittle.core.fingerprints import code_fingerprint

IMPORTS = """
import abc, collections, dataclasses, enum, functools, logging, pathlib, typing
import brittle, numpy, pandas, pydantic, torch
"""


def instance(body, bases=""):
    return f"class A({bases}):\n    def __call__(self): pass\n{indent(body, '    ')}\nattack = A()"


def using(definition):
    return f"{definition}\ndef attack(): return step"


CHAIN = "\n".join(f"def f{i}(): return f{i + 1}()" for i in range(40))
# Each is written with STEP as 0 and as 1.
SOURCES = {
    "static method": instance("@staticmethod\ndef step(): return STEP"),
    "class method": instance("@classmethod\ndef step(cls): return STEP"),
    "property": instance("@property\ndef step(self): return STEP"),
    "setter": instance("step = property(None, lambda self, _: STEP)"),
    "cached property": instance("@functools.cached_property\ndef step(self): return STEP"),
    "cached static method": instance("@staticmethod\n@functools.cache\ndef step(): return STEP"),
    "partial method": instance("step = functools.partialmethod(max, STEP)"),
    "dispatched method": instance("@functools.singledispatchmethod\ndef f(self, x): return STEP"),
    "dunder method": instance("def __getitem__(self, _): return STEP"),
    "private method": instance("def __step(self): return STEP"),
    "slot": instance("__slots__ = 'step', 'empty'\ndef __init__(self): self.step = 5")
    + "\nattack.step = STEP",
    "inherited slot": "class B: __slots__ = 'step',\n" + instance("", "B") + "\nattack.step = STEP",
    "inherited": "class B(abc.ABC):\n    step = staticmethod(lambda: STEP)\n" + instance("", "B"),
    "metaclass": "class M(type): step = STEP\n" + instance("", "metaclass=M"),
    "method of a dict": instance("def step(self): return STEP", "dict"),
    "module's weight": instance("", "torch.nn.Sequential")
    + "\nattack.append(torch.nn.Sequential(torch.nn.Sequential(torch.nn.PReLU(init=STEP))))",
    "private attribute": "class attack(brittle.FixedEpsilonAttack): _step: int = STEP",
    "subclass's dunder": "class attack(brittle.FixedEpsilonAttack): __len__ = lambda _: STEP",
    "dataclass": using("@dataclasses.dataclass(slots=True)\nclass C: x: int\nstep = C(STEP)"),
    "named tuple": using("class C(typing.NamedTuple):\n    def f(self): return STEP\nstep = C()"),
    "enum": using("class step(enum.Enum): SIZE = STEP"),
    "cached function": using("@functools.lru_cache\ndef step(): return STEP"),
    "decorated function": using("@torch.no_grad()\ndef step(): return STEP"),
    "compiled function": using("@torch.compile\ndef step(): return STEP"),
    "compiled module": using("step = torch.compile(torch.nn.PReLU(init=STEP))"),
    "pydantic instance": using("class C(pydantic.BaseModel): _x: int\nstep = C()\nstep._x = STEP"),
    "function's attribute": using("def step(): pass\nstep.size = STEP"),
    "bound built-in": using("step = {'size': STEP}.get"),
    "set of functions": using("step = {'a', 'b', 'c', lambda: STEP}"),
    "long chain": using(f"{CHAIN}\ndef f40(): return STEP\nstep = f0"),
    "nesting": using("step = [[[1], 2], [[1, 2]]][STEP]"),
    "repeat": using("a, b = [1], [2]\nstep = [a, b, [a, b][STEP]]"),
    "tensor's shape": using("step = torch.zeros([(2, 3), (3, 2)][STEP], dtype=torch.bfloat16)"),
    "table": using("step = pandas.Series([0] * 500 + [STEP] + [0] * 500)"),
    "beside a logger": using("step = logging.getLogger('a'), pathlib.Path('a'), STEP"),
}


def built(source, step):
    exec(IMPORTS + source.replace("STEP", str(step)), scope := {"__name__": __name__})
    return scope["attack"]


@pytest.mark.parametrize("kind", SOURCES)
def test_a_change_is_noticed_wherever_it_is(kind):
    first, again, changed = (code_fingerprint(built(SOURCES[kind], step)) for step in (0, 0, 1))
    assert first == again != changed


@pytest.mark.slow
def test_another_process_gets_the_same_fingerprints():
    script = (
        "from test_fingerprints import *\n"
        "print(*(code_fingerprint(built(source, 0)) for source in SOURCES.values()))"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "1"}
    theirs = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    ours = {kind: code_fingerprint(built(source, 0)) for kind, source in SOURCES.items()}
    assert dict(zip(SOURCES, theirs.split(), strict=True)) == ours


@pytest.mark.parametrize(
    ("folder", "source"),
    [
        ("mine", "import own.parts\ndef attack(): return own.parts.step()"),
        ("mine", "from own import parts\ndef attack(): return getattr(parts, 'step')()"),
        ("mine", "def attack():\n    from own.parts import step\n    import absent"),
        ("mine", "def attack():\n    import own.parts\n    return own.parts.step()"),
        ("mine", "from own import relative as attack"),
        ("mine", "from own.parts import scripted\ndef attack(): return scripted"),
        ("site-packages", "from own.parts import step\nattack = functools.partial(step)"),
        ("site-packages", "from own import relative as attack"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_users_other_files_are_followed_as_far_as_they_are_used(folder, source, monkeypatch):
    (package := Path(folder, "own")).mkdir(parents=True)
    (package / "__init__.py").write_text("def relative():\n    from .parts import step")
    monkeypatch.syspath_prepend(Path(folder).resolve())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def fingerprint(step, unused):
        (package / "parts.py").write_text(
            f"import torch\nspare = {unused}\ndef step(): return {step}\n"
            "@torch.jit.script\ndef scripted(x: int): return x + step()"
        )
        try:
            return code_fingerprint(built(source, 0))
        finally:
            for name in ("own", "own.parts"):
                sys.modules.pop(name, None)

    assert fingerprint(1, 0) == fingerprint(1, 10) != fingerprint(20, 0)


def test_a_folder_refuses_an_attack_whose_static_method_changed():
    source = (
        "class A:\n"
        "    @staticmethod\n"
        "    def step(eps): return STEP * eps\n"
        "    def __call__(self, model, images, labels, eps): return images + self.step(eps)\n"
        "attack = A()"
    )
    given = {"models": linear(), "data": labelled(linear(), 6), "studies": "mine", "out": "run"}
    attack = built(source, 0)
    for same in (attack, attack, built(source, 0)):
        assert value(run(**given, eps=0.01, attacks={"mine": same}), "mine", "accuracy") == [1]
    with pytest.raises(BrittleError, match=r"mine\.code"):
        run(**given, eps=0.01, attacks={"mine": built(source, 1)})
