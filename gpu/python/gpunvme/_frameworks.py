"""Makes NumPy arrays and PyTorch tensors. Neither package is imported until it is needed."""

import importlib
import importlib.util
from typing import Any, Literal

from ._cuda import beside_captures

FrameworkName = Literal["numpy", "np", "torch", "pt"]


def _need(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ModuleNotFoundError(f"{purpose}; run `pip install {module}`", name=module) from None


def dtype_name(dtype: Any) -> str:
    """PyTorch's name for a dtype of any framework. NumPy's scalar types, and names, will do."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


class NumPy:
    on_device = False

    def __init__(self) -> None:
        self.module = _need("numpy", "arrays need NumPy")

    def dtype(self, name: str) -> Any:
        """`name` is PyTorch's, which NumPy and ml_dtypes share."""
        if name.startswith(("bfloat", "float8")):
            purpose = f"NumPy has no {name}: ask for tensors with device='cpu', or add the type"
            return self.module.dtype(getattr(_need("ml_dtypes", purpose), name))
        if name.startswith(("float4_", "float6_")):
            raise TypeError(f"NumPy has no {name}; ask for tensors with device='cpu'")
        return self.module.dtype(name)

    def empty(self, dtype: Any, shape: tuple[int, ...]) -> Any:
        return self.module.empty(shape, dtype)

    def wrap(self, buffer: object, dtype: Any, shape: tuple[int, ...]) -> Any:
        return self.module.ndarray(shape, dtype, buffer)


class Torch:
    def __init__(self, device: Any) -> None:
        self.module = _need("torch", "tensors need PyTorch")
        self.device = self.module.device(
            f"cuda:{device}" if isinstance(device, int) else device or "cpu"
        )
        if self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"the device is {self.device}, but must be the CPU or a CUDA device")
        self.on_device = self.device.type == "cuda"
        if self.on_device and not self.module.cuda.is_available():
            raise RuntimeError(f"PyTorch finds no GPU for device={device!r}; try device='cpu'")

    def dtype(self, name: str) -> Any:
        if not hasattr(self.module, name):
            raise TypeError(f"PyTorch {self.module.__version__} has no {name}")
        return getattr(self.module, name)

    def empty(self, dtype: Any, shape: tuple[int, ...]) -> Any:
        with beside_captures(self.on_device):
            return self.module.empty(shape, dtype=dtype, device=self.device)

    def wrap(self, buffer: object, dtype: Any, shape: tuple[int, ...]) -> Any:
        return self.module.frombuffer(buffer, dtype=dtype).reshape(shape).detach()


Framework = NumPy | Torch


def choose(framework: FrameworkName | None, device: Any) -> Framework:
    """Naming a device asks for PyTorch, though NumPy stands in for it on the CPU."""
    on_host = device is None or str(device) == "cpu"
    if framework is None:
        no_torch = device is None or (on_host and not importlib.util.find_spec("torch"))
        framework = "numpy" if no_torch else "torch"
    if framework in ("torch", "pt"):
        return Torch(device)
    if framework not in ("numpy", "np"):
        raise ValueError(f"the framework is {framework!r}, but must be 'numpy' or 'torch'")
    if not on_host:
        raise ValueError(f"NumPy arrays cannot be on {device!r}; use framework='torch'")
    return NumPy()
