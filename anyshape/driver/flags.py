"""The flags that commands share, in groups. A command takes a group by having a parameter of its type."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from anyshape.api.recipe import Recipe
from anyshape.compiler.ir import Program
from anyshape.errors import InputError
from anyshape.verify.inputs import Feeds, read_inputs
from anyshape.verify.sizes import SizeSpace

Json = Annotated[bool, Option("--json", help="Print JSON.")]
OutputPath = Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Write to this file.")]
Many = list[str] | None
_flag = functools.partial(Option, show_default=False)


def assignments(flag: str, texts: Iterable[str] | None, pattern: str, example: str) -> dict[str, str]:
    """`NAME=VALUE` arguments by name. The name may itself hold an equals sign."""
    found: dict[str, str] = {}
    for text in texts or ():
        name, equals, value = text.rpartition("=")
        if not (equals and re.fullmatch(pattern, value, re.ASCII)):
            raise InputError(f"cannot read '{flag} {text}': write it like {example}")
        if found.setdefault(name, value) != value:
            raise InputError(f"{flag} gives '{name}' both {found[name]} and {value}")
    return found


@dataclass(frozen=True)
class ModelFlags:
    model: Annotated[
        str | None,
        Argument(metavar="MODEL", show_default=False, help="An ONNX file, a saved model, IR text (.ir), or 'demo'."),
    ] = None
    dim: Annotated[Many, _flag(metavar="NAME=N|LO:HI", help="A size or bounds for a symbol.")] = None
    input_dim: Annotated[Many, _flag(metavar="NAME=D,D,...", help="Other dims for an input: sizes or names.")] = None
    int8: Annotated[bool, _flag("--int8", help="Quantise the products and convolutions to 8 bits.")] = False
    calibrate: Annotated[
        Many, _flag(metavar="FILE", help="Inputs for quantising, --fp16 or --bf16: an .npz or test-data folder.")
    ] = None
    fp8: Annotated[bool, _flag("--fp8", help="Quantise weights to 8-bit floats; with --calibrate, inputs too.")] = False
    int4: Annotated[bool, _flag("--int4", help="Store the weights of products in 4 bits, and of lookups in 8.")] = False

    @property
    def quantized(self) -> str | None:
        """The format to quantise to."""
        chosen = [name for name, on in (("int8", self.int8), ("fp8", self.fp8), ("int4", self.int4)) if on]
        if len(chosen) > 1:
            raise InputError(f"give only one of --{' and --'.join(chosen)}")
        return next(iter(chosen), None)

    def _dims(self, pattern: str) -> dict[str, str]:
        sizes = [text for text in self.dim or () if ":" not in text.rpartition("=")[2]]
        texts = sizes if ":" not in pattern else [text for text in self.dim or () if text not in sizes]
        return assignments("--dim", texts, pattern, "--dim seq=128 or --dim batch=1:64")

    @property
    def sizes(self) -> dict[str, int]:
        return {name: int(value) for name, value in self._dims(r"\d{1,18}").items()}

    @property
    def bounds(self) -> dict[str, tuple[int, int]]:
        pairs = {name: value.split(":") for name, value in self._dims(r"\d{1,18}:\d{1,18}").items()}
        return {name: (int(lo), int(hi)) for name, (lo, hi) in pairs.items()}

    @property
    def input_dims(self) -> dict[str, list[int | str]]:
        texts = assignments("--input-dim", self.input_dim, r"([^,]+(,[^,]+)*)?", "--input-dim x=batch,3,224,224")
        return {
            name: [
                int(dim) if re.fullmatch(r"-?[0-9]{1,18}", dim) else dim
                for dim in map(str.strip, text.split(","))
                if dim
            ]
            for name, text in texts.items()
        }


@dataclass(frozen=True)
class TargetFlags:
    target: Annotated[
        str | None, _flag(metavar="T", help="auto (the default), ref, cpu, gpu, gpu:CARD or emu:CARD.")
    ] = None
    gpu: Annotated[bool, _flag("--gpu", help="Short for --target gpu.")] = False
    cpu: Annotated[bool, _flag("--cpu", help="Short for --target cpu.")] = False
    ref: Annotated[bool, _flag("--ref", help="Short for --target ref.")] = False
    fp16: Annotated[bool, _flag("--fp16", help="Store and multiply floats as fp16.")] = False
    bf16: Annotated[bool, _flag("--bf16", help="Store and multiply floats as bf16.")] = False
    tf32: Annotated[bool, _flag("--tf32", help="Let fp32 products use TF32 matrix cores.")] = False
    threads: Annotated[int | None, _flag(min=1, metavar="N", help="How many threads the CPU target uses.")] = None
    device: Annotated[int, _flag(min=0, metavar="N", help="Which GPU to use.")] = 0
    skip_padding: Annotated[
        str | None, _flag(metavar="INPUT", help="Compute only the tokens where this mask is not zero.")
    ] = None
    disable_pass: Annotated[Many, _flag(metavar="NAME", help="Leave a pass out.")] = None
    state: Annotated[Many, _flag(metavar="auto|OUT=IN", help="Keep an output as an input's next value.")] = None

    def _one_of(self, *names: str, also: str | None = None) -> str | None:
        chosen = dict.fromkeys([*(name for name in names if getattr(self, name)), *([] if also is None else [also])])
        if len(chosen) > 1:
            raise InputError(f"choose one of {' and '.join(chosen)}")
        return next(iter(chosen), None)

    @property
    def name(self) -> str | None:
        return self._one_of("gpu", "cpu", "ref", also=self.target)

    @property
    def precision(self) -> str | None:
        return self._one_of("fp16", "bf16", "tf32")

    @property
    def ask_for_a_compile(self) -> bool:
        return bool(self.name or self.precision or self.skip_padding or self.disable_pass or self.state)

    def recipe(self, target: str = "auto") -> Recipe:
        """`target` is the one to use if no flag names one."""
        name = target if self.name is None else self.name
        recipe = Recipe.of(
            name, self.precision, threads=self.threads, device=self.device, skip_padding=self.skip_padding
        )
        if self.state:
            pairs = self.state != ["auto"] and assignments("--state", self.state, ".+", "--state auto or --state hn=h0")
            recipe = recipe.with_state(pairs or "auto")
        return recipe.without(name for text in self.disable_pass or () for name in text.split(","))


@dataclass(frozen=True)
class InputFlags:
    input: Annotated[
        Many, _flag("--input", "-i", metavar="FILE", help="NAME=FILE.npy, an .npz file or an ONNX test-data folder.")
    ] = None
    fill0: Annotated[Many, _flag(metavar="NAME", help="Fill an input with zeros.")] = None
    fill1: Annotated[Many, _flag(metavar="NAME", help="Fill an input with ones.")] = None
    seed: Annotated[int | None, _flag(min=0, metavar="N", help="The seed of generated inputs and random ops.")] = None

    def feeds(self, program: Program, sizes: dict[str, int]) -> tuple[Feeds, SizeSpace]:
        fills = dict.fromkeys(self.fill0 or (), 0) | dict.fromkeys(self.fill1 or (), 1)
        feeds = Feeds(program, read_inputs(program.inputs, self.input or ()), fills, self.seed or 0)
        return feeds, SizeSpace(program, feeds.sizes).named(sizes)


def with_groups(function: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of a command's groups as parameters, and gather them again for the call."""
    own = inspect.signature(function, eval_str=True).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if dataclasses.is_dataclass(p.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def call(**values: Any) -> None:
        made = {name: group(*(values.pop(field) for field in fields[name])) for name, group in groups.items()}
        function(**made, **values)

    flat = [p for name in own for p in (fields[name].values() if name in groups else [own[name]])]
    call.__name__, call.__doc__ = function.__name__, function.__doc__
    call.__annotations__ = {p.name: p.annotation for p in flat}
    call.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    return call
