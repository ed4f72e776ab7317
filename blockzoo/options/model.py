"""Options that say how a model is opened: its revision, template, diffusion settings, weights and mesh."""

from dataclasses import dataclass

from blockzoo.errors import BlockzooError, suggestion
from blockzoo.options.types import Context, Count, Natural, PathText, Quantization

MESH_AXES = ("data", "fsdp", "expert", "context", "tensor")  # ordered from the least communication to the most


@dataclass(frozen=True, kw_only=True)
class HubOptions:
    revision: str | None = None
    """A branch, a tag or a commit of the model on the Hub. Default: main."""


@dataclass(frozen=True, kw_only=True)
class TemplateOptions:
    chat_template: PathText = None
    """A Jinja file to use in place of the model's chat template, or chatml-tools. An export carries it."""


@dataclass(frozen=True, kw_only=True)
class DiffusionOptions:
    contract: str | None = None
    """shifted/seed_and_mask or same_position/all_masked. Default: the checkpoint's, else the architecture's."""
    block_size: Count | None = None
    """Tokens in a block. Default: the checkpoint's, else 4."""
    mask_token_id: Natural | None = None
    """The token that replaces a masked one. Default: the checkpoint's, else an unused one."""
    context: Context | None = None
    """What earlier blocks look like in training. Default: the checkpoint's, else clean."""


@dataclass(frozen=True, kw_only=True)
class WeightOptions:
    quantize: Quantization | None = None
    """Round the matrices while loading: less memory, faster on a CPU, a higher loss. In training, a frozen base."""


@dataclass(frozen=True, kw_only=True)
class MeshOptions:
    mesh: str | None = None
    """Sizes of the axes data, fsdp, tensor, context and expert, as in fsdp=4,tensor=2. Default: all devices."""

    def __post_init__(self) -> None:
        if self.mesh is not None:
            mesh_sizes(self.mesh)


def mesh_sizes(spec: str) -> dict[str, int]:
    """Parse a value of --mesh. A size of -1 takes the devices that are left."""
    sizes: dict[str, int] = {}
    for part in spec.replace(" ", "").split(","):
        axis, _, size = part.partition("=")
        if axis not in MESH_AXES:
            raise BlockzooError(f"--mesh has no axis {axis!r}. {suggestion(axis, MESH_AXES)}")
        is_size = int(size) > 0 if size.isdecimal() else size == "-1" and -1 not in sizes.values()
        if axis in sizes or not is_size:
            raise BlockzooError(f"--mesh cannot take {part!r}. Give each axis one size, as in fsdp=4,tensor=2.")
        sizes[axis] = int(size)
    return sizes
