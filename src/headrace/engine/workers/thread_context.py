"""Settings of the caller that change what a function computes. Workers get them too."""

import contextvars
import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from headrace.engine.state.draws import present_seeds

# The seeds of a driver on another machine, for the runs that this thread makes on its behalf.
_lent_seeds: contextvars.ContextVar[Sequence[int]] = contextvars.ContextVar("headrace-seeds", default=())


@dataclass(frozen=True)
class _Setting:
    """One of torch's settings: how to read it, how to set it, and what a fresh process has."""

    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]
    default: Any


def _flag(path: str, default: Any) -> _Setting:
    *owners, name = path.split(".")
    return _Setting(
        lambda torch: getattr(functools.reduce(getattr, owners, torch), name),
        lambda torch, value: setattr(functools.reduce(getattr, owners, torch), name, value),
        default,
    )


def _autocast(device: str) -> _Setting:
    def enter(torch: Any, dtype: str | None) -> None:
        torch.set_autocast_enabled(device, dtype is not None)
        torch.set_autocast_cache_enabled(False)  # Only the end of a `with` block would empty it.
        if dtype:
            torch.set_autocast_dtype(device, getattr(torch, dtype))

    return _Setting(
        lambda torch: _name(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None,
        enter,
        None,
    )


def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


_TORCH = {
    "gradients": _Setting(lambda t: t.is_grad_enabled(), lambda t, on: t.set_grad_enabled(on), True),
    "dtype": _Setting(
        lambda t: _name(t.get_default_dtype()), lambda t, name: t.set_default_dtype(getattr(t, name)), "float32"
    ),
    "device": _Setting(lambda t: str(t.get_default_device()), lambda t, name: t.set_default_device(name), "cpu"),
    "autocast on the CPU": _autocast("cpu"),
    "autocast on CUDA": _autocast("cuda"),
    "determinism": _Setting(
        lambda t: t.get_deterministic_debug_mode(), lambda t, mode: t.set_deterministic_debug_mode(mode), 0
    ),
    "matmul precision": _Setting(
        lambda t: t.get_float32_matmul_precision(), lambda t, name: t.set_float32_matmul_precision(name), "highest"
    ),
    **{
        path: _flag(f"backends.{path}", default)
        for path, default in {
            "cudnn.allow_tf32": True,
            "cudnn.benchmark": False,
            "cudnn.deterministic": False,
            "cudnn.enabled": True,
            "mkldnn.enabled": True,
            "cuda.matmul.allow_fp16_reduced_precision_reduction": True,
            "cuda.matmul.allow_bf16_reduced_precision_reduction": True,
            # These take the place of the older TF32 settings above, which refuse to be read once they are used.
            "fp32_precision": "none",
            "cuda.matmul.fp32_precision": "none",
            "cudnn.conv.fp32_precision": "tf32",
            "cudnn.rnn.fp32_precision": "tf32",
            "mkldnn.matmul.fp32_precision": "none",
        }.items()
    },
}


def _torch_settings(torch: Any) -> dict[str, Any]:
    """Return those that differ from a fresh process's."""
    changed = {}
    for name, setting in _TORCH.items() if torch else ():
        try:
            if (value := setting.get(torch)) != setting.default:
                changed[name] = value
        except (AttributeError, RuntimeError, TypeError):  # This version lacks it.
            continue
    return changed


@dataclass(frozen=True)
class ThreadContext:
    torch: dict[str, Any] = field(default_factory=dict)
    decimals: Any = None
    float_errors: dict[str, str] | None = None
    context: contextvars.Context | None = None  # For threads. It cannot be pickled.
    seeds: Sequence[int] = ()  # For a run on another machine.

    @classmethod
    def capture(cls) -> "ThreadContext":
        def ask(module: str, function: str) -> Any:
            return getattr(sys.modules.get(module), function, lambda: None)()

        decimals, torch = ask("decimal", "getcontext"), _torch_settings(sys.modules.get("torch"))
        return cls(torch, decimals and decimals.copy(), ask("numpy", "geterr"), contextvars.copy_context())

    def is_current(self) -> bool:
        """Return whether the calling thread still has these settings."""
        now = self.capture()
        same_errors = not self.float_errors or self.float_errors == now.float_errors
        same_decimals = not self.decimals or _arithmetic(self.decimals) == _arithmetic(now.decimals)
        return self.torch == now.torch and same_errors and same_decimals

    def portable(self) -> "ThreadContext":
        """Return it in a form for another machine, whose own runs then draw the same random numbers."""
        return replace(self, context=None, seeds=draw_seeds())

    def apply(self) -> None:
        """Give this thread the settings. A library that it has not imported is left alone, unless it must not be."""
        torch = importlib.import_module("torch") if self.torch else None
        for name, value in self.torch.items():
            if _torch_settings(torch).get(name, _TORCH[name].default) != value:
                _TORCH[name].set(torch, value)
        if self.decimals:
            importlib.import_module("decimal").setcontext(self.decimals.copy())
        if self.float_errors and ("numpy" in sys.modules or "raise" in self.float_errors.values()):
            importlib.import_module("numpy").seterr(**self.float_errors)
        _lent_seeds.set(self.seeds)

    def run(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call a function under these settings, as the body of a new thread."""
        context = self.context.copy() if self.context else contextvars.Context()
        context.run(replace(self, torch=_of_one_thread(self.torch)).apply)
        context.run(function, *arguments)


def draw_seeds() -> Sequence[int]:
    """Return what a run that starts now mixes into the seeds of the global generators."""
    return _lent_seeds.get() or present_seeds()


def _of_one_thread(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that belong to a thread. The others are the whole process's, and the script's."""
    return {name: value for name, value in settings.items() if name.startswith(("gradients", "device", "autocast"))}


def _arithmetic(context: Any) -> tuple[Any, ...]:
    return context.prec, context.rounding, context.Emin, context.Emax, dict(context.traps)
