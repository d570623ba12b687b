"""fmesh for Hugging Face's transformers: the Hub's weights in and out of sharded models, and Trainer's steps."""

from fmesh.integrations._versions import require as _require

_require("transformers", at_least="5.27", below="5.28", extra="transformers")

from fmesh.integrations.transformers._load import load_pretrained  # noqa: E402
from fmesh.integrations.transformers._save import save_pretrained  # noqa: E402
from fmesh.integrations.transformers._trainer import TrainerMixin  # noqa: E402

__all__ = ["TrainerMixin", "load_pretrained", "save_pretrained"]
