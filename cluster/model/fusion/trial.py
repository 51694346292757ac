"""Try each part's kernels against Transformers' module, and put in those that match."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial, singledispatch
from itertools import islice, tee
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cluster.model.backends.base import Inputs
from cluster.model.fusion.recipe import Part, Recipe
from cluster.model.hf.traced_model import TracedModel
from cluster.model.layers.experts import experts_in
from cluster.model.layers.linear import LayerOutput, LayerProxy, PackedLinear
from cluster.model.layers.recurrent import Mixer
from cluster.model.runner import Runner, Tensors
from cluster.model.spec import Layers

CosSin = tuple[Tensor, Tensor]
Kernel = Callable[..., LayerOutput]  # It is called as the module that it replaces is.
Builder = Callable[[Part, "Trial"], Kernel | None]

THRESHOLD_OPS = {"clamp", "clamp_min", "clamp_max", "clip", "minimum", "maximum", "where", "tanh"}


class Unfit(Exception):
    """No kernel can take this part's place, as it is held or called."""


def _no_kernel(part: Part, trial: "Trial") -> Kernel | None:
    return None


# For each kind of part, a device registers what builds its kernels and returns the `first_match`.
on_cpu, on_gpu = singledispatch(_no_kernel), singledispatch(_no_kernel)


class Call(NamedTuple):
    args: tuple[Any, ...]
    options: dict[str, Any]
    output: LayerOutput | None = None

    @property
    def hidden(self) -> Tensor:
        hidden = self.args[0] if self.args else self.options.get("hidden_states")
        if not isinstance(hidden, Tensor):
            raise Unfit
        return hidden

    def argument(self, key: int | str) -> Tensor:
        return self.args[key] if isinstance(key, int) else self.options[key]

    def on(self, hidden: Tensor) -> "Call":
        if self.args:
            return Call((hidden, *self.args[1:]), self.options)
        return Call((), self.options | {"hidden_states": hidden})

    def rope(self) -> CosSin:
        """The model's own cos and sin, so that every kind of RoPE scaling works."""
        cos_sin = self.options.get("position_embeddings")
        if not (isinstance(cos_sin, tuple) and cos_sin[0].shape[:-1] == self.hidden.shape[:-1]):
            raise Unfit
        return cos_sin


def fuse(
    build: Builder, runner: Runner, layers: Layers, inputs: Inputs, boundary: Tensors
) -> dict[int, Kernel]:
    """Fuse every part that can be, in one pass over the range. Returns the whole layers."""
    model, whole = runner.traced_model, dict[int, Kernel]()

    def visit(recipe: Recipe, *args: Any, **options: Any) -> LayerOutput:
        runner.inputs = inputs  # Only RoPE is for far positions. The pool has one block.
        trial = Trial(build, runner, recipe, call := Call(args, options))
        if kernel := trial.fuse(recipe.layer):
            whole[recipe.index] = kernel
        output = None if kernel else trial.calls[recipe.layer].output  # Later layers may need it.
        return model.trace.layers[recipe.index].as_output(call.hidden) if output is None else output

    recipes = [Recipe(model, index) for index in range(*layers)]
    if any(recipe.parts for recipe in recipes):
        runner.route[slice(*layers)] = [LayerProxy(one.layer, visit, one) for one in recipes]
        runner.run(layers, at_far_positions(model, inputs), boundary)
    for index, layer in enumerate(model.layers[slice(*layers)], layers[0]):
        runner.route[index] = LayerProxy(layer, whole[index]) if index in whole else layer
    return whole


def at_far_positions(model: TracedModel, inputs: Inputs) -> Inputs:
    """Some layers scale their queries, but only at large positions."""
    far = torch.linspace(0, model.max_positions - 1, len(inputs.positions))
    return inputs._replace(positions=far.to(inputs.positions))


def agree(ours: Tensor, theirs: Tensor) -> bool:
    """Whether they differ, in each row, by no more than rounding."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    tolerance, theirs = max(1e-4, 2 * torch.finfo(ours.dtype).eps), theirs.float()
    return bool(((ours.float() - theirs).norm(dim=-1) <= tolerance * theirs.norm(dim=-1)).all())


def _tensors(output: LayerOutput) -> Sequence[Tensor]:
    return [t for t in output if t is not None] if isinstance(output, tuple) else [output]


class Trial:
    """One layer, at its turn in a pass over the trial batch."""

    def __init__(self, build: Builder, runner: Runner, recipe: Recipe, call: Call) -> None:
        self.runner, self.recipe, self._build, self._call = runner, recipe, build, call
        self._calls: dict[object, Call] = {}
        self.kernels: dict[nn.Module, Kernel | None] = {}

    def fuse(self, module: nn.Module) -> Kernel | None:
        """Replace it with a kernel or, failing that, the parts inside it."""
        if module not in self.kernels:
            kernel = self.kernels[module] = None
            if part := self.recipe.parts.get(module):
                with contextlib.suppress(Unfit, TypeError):  # Other arguments than a kernel's.
                    kernel = self.kernels[module] = self._build(part, self)
            spec = self.recipe.model.attention[self.recipe.index]
            if not (part and kernel):
                for child in module.children():
                    self.fuse(child)
            elif spec and module is spec.module:
                module.forward = partial(_if_causal, self.runner, kernel, module.forward)
            elif module is not self.recipe.layer and not part.absorbed:
                module.forward = kernel
        return self.kernels[module]

    @property
    def calls(self) -> dict[object, Call]:
        """Run the layer once, to see how it calls each of its modules."""
        if not self._calls:  # `cached_property` would hold one lock across ranks' all-reduces.
            self._run()
        return self._calls

    def rehearse(self) -> None:
        """Find `calls` with the trace's stand-ins, which read no weights, and run only on a CPU."""
        with contextlib.ExitStack() as stack:
            for module in self.recipe.layer.modules():
                if isinstance(module, PackedLinear):
                    stack.callback(setattr, module, "product", module.product)
                    module.set_tracing(True)
            for experts in experts_in(self.recipe.layer):
                stack.callback(setattr, experts, "matrices", experts.matrices)
                experts.matrices = {}
            for mixer in self.recipe.model.mixers[self.recipe.index]:
                if mixer.module in self.recipe.parts:  # Its scan in torch is slow.
                    stack.callback(vars(mixer).pop, "run")
                    vars(mixer)["run"] = partial(_unmixed, mixer)
            self._run()

    def _run(self) -> None:
        def note(module: nn.Module, *call: Any) -> None:
            self._calls[module] = Call(*call)

        with contextlib.ExitStack() as stack:
            for module in self.recipe.layer.modules():
                stack.enter_context(module.register_forward_hook(note, with_kwargs=True))
            self.recipe.layer(*self._call.args, **self._call.options)

    def call_of(self, module: object) -> Call:
        if not (call := self._call if module is self.recipe.layer else self.calls.get(module)):
            raise Unfit
        return call

    def first_match(
        self,
        theirs: Kernel,
        kernels: Iterable[Kernel],
        call: Call | None = None,
        opaque: Sequence[tuple[object, str]] = (),
        outcome: Callable[[Any], Sequence[Tensor]] = _tensors,
        thresholds: Collection[str] = (),
    ) -> Kernel | None:
        """The first with the `outcome` of `theirs`, called as its layer calls it, on random rows.

        In 16 bits, rounding through a large part could hide a real difference, or send a token to
        another expert. So the `opaque` methods, which both sides call, return the same random
        values to both, and what enters them is compared too. They also keep out all-reduces.
        """
        given, seen = call or self.call_of(theirs), list[Tensor]()

        def stand_in(real: Call | None, *args: Any, **options: Any) -> LayerOutput:
            rows = next(one for one in (*args, *options.values()) if isinstance(one, Tensor))
            seen.append(rows.reshape(len(self.runner.inputs.positions), -1).clone())
            return _random_like(real.output if real else rows, seed=len(seen))

        def run(work: Kernel) -> tuple[tuple[int, int], list[Tensor]]:
            seen.clear()
            args, options, _ = given.on(_random_like(given.hidden, seed=0))
            output = work(*args, **options)
            tensors = [*seen, *outcome(output)]
            return (isinstance(output, tuple) and len(output), len(tensors)), tensors

        def compare() -> int | None:
            with contextlib.ExitStack() as stack:
                for owner, name in opaque:
                    stack.callback(setattr, owner, name, getattr(owner, name))
                    setattr(owner, name, partial(stand_in, self.calls.get(owner)))
                with NoThresholds(thresholds):
                    form, expected = run(theirs)
                for index, (own_form, found) in enumerate(map(run, tried)):
                    if own_form == form and all(map(agree, found, expected)):
                        return index
            return None

        tried, again = tee(kernels)
        index = self.runner.verdicts.decide(f"{type(theirs).__name__} {self.recipe.index}", compare)
        return None if index is None else next(islice(again, index, None))


class NoThresholds(TorchFunctionMode):
    """A trial may never reach the values where these ops matter, so a kernel must know of each."""

    def __init__(self, known: Collection[str] = ()) -> None:
        super().__init__()
        self._unknown = THRESHOLD_OPS.difference(known)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").strip("_") in self._unknown:
            raise Unfit
        return func(*args, **kwargs or {})


def _unmixed(mixer: Mixer, chunks: object, rows: Tensor) -> LayerOutput:
    return mixer.as_output(rows.clone())


def _random_like(like: Any, seed: int) -> Any:
    """Rows of falling size, so that a hidden state does not drown what a layer adds to it.

    Their mean is not zero, which tells LayerNorm from RMSNorm.
    """
    if isinstance(like, tuple):
        return _random_like(like[0], seed), *like[1:]
    rows = torch.randn(like.flatten(0, -2).shape, generator=torch.Generator().manual_seed(seed))
    return ((rows + 0.25) * torch.logspace(0.5, -1, len(rows))[:, None]).view(like.shape).to(like)


def _if_causal(runner: Runner, kernel: Kernel, own: Kernel, *args: Any, **more: Any) -> LayerOutput:
    """No kernel lets an image's rows see those after them."""
    images = runner.inputs.images
    return (own if images and images.is_bidirectional else kernel)(*args, **more)
