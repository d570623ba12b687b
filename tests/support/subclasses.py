"""Small tensor subclasses that behave as torchao's do. .ci/real-stacks runs the real ones."""

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
_KEEP_CLASS = {aten.detach.default, aten.view.default, aten.slice.Tensor, aten.split.Tensor, aten.clone.default}
_KEEP_CLASS |= {aten.new_zeros.default, aten.empty_like.default, aten.as_strided.default, aten._to_copy.default}


class Wrapped(torch.Tensor):
    """Holds a plain tensor, and may cache a scale that is worked out from it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=inner.device
        )

    def __init__(self, inner):
        self.inner, self.scale = inner, None

    def __tensor_flatten__(self):
        return ["inner", *(["scale"] if self.scale is not None else [])], {"kind": torch.float8_e4m3fn}

    @staticmethod
    def __tensor_unflatten__(parts, context, size, stride):
        return Wrapped(parts["inner"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        args, kwargs = tree_map_only(Wrapped, lambda each: each.inner, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return tree_map_only(torch.Tensor, Wrapped, result) if func in _KEEP_CLASS else result

    def __repr__(self):
        return f"Wrapped({self.inner})"


class Blocks(torch.Tensor):
    """int8 codes, with a scale for each block of elements."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, codes, scales, block):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scales.dtype, device=codes.device)

    def __init__(self, codes, scales, block):
        self.codes, self.scales, self.block = codes, scales, block

    @classmethod
    def of(cls, tensor, block=4):
        rows = tensor.reshape(-1, block)
        scales = rows.abs().amax(1).clamp(min=1e-12) / 127
        return cls((rows / scales[:, None]).round().to(torch.int8).view(tensor.shape), scales, block)

    def plain(self):
        return (self.codes.reshape(-1, self.block) * self.scales[:, None]).view(self.shape)

    def __tensor_flatten__(self):
        return ["codes", "scales"], [self.block]

    @classmethod
    def __tensor_unflatten__(cls, parts, context, size, stride):
        return cls(parts["codes"], parts["scales"], *context)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        first = args[0]
        if func is aten.detach.default or (func is aten.view.default and tuple(args[1]) == first.shape):
            return cls(first.codes, first.scales, first.block)
        if func is aten.copy_.default and isinstance(first, Blocks):
            new = args[1] if isinstance(args[1], Blocks) else cls.of(args[1], first.block)
            first.codes.copy_(new.codes), first.scales.copy_(new.scales)
            return first
        args, kwargs = tree_map_only(Blocks, Blocks.plain, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self):
        return f"Blocks({self.codes}, {self.scales})"


class BlockMomentum(torch.optim.Optimizer):
    """Keeps its momentum in Blocks, on the ranks whose shard divides into them."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": torch.tensor(0.05)})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                local, grad = (getattr(each, "_local_tensor", each) for each in (parameter, parameter.grad))
                if not self.state[parameter]:
                    zeros = Blocks.of(local * 0) if local.numel() and not local.numel() % 4 else local * 0
                    if local is not parameter:
                        zeros = type(parameter)(zeros, parameter._spec, requires_grad=False)
                    self.state[parameter]["momentum"] = zeros
                momentum = self.state[parameter]["momentum"]
                momentum = getattr(momentum, "_local_tensor", momentum)
                momentum.copy_(momentum * 0.5 + grad)
                local -= momentum * group["lr"]
