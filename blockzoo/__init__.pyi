from .checkpoints.diffusion import to_block_diffusion as to_block_diffusion
from .checkpoints.export.save import save as save
from .checkpoints.load import load as load
from .errors import BlockzooError as BlockzooError
from .generation.api import generate as generate
from .generation.api import stream as stream
from .models.registry import register_architecture as register_architecture
from .models.registry import register_contract as register_contract
from .objectives.lora import add_lora as add_lora
from .objectives.on_policy.replay import replay as replay
from .objectives.predictions import logits as logits
from .objectives.predictions import loss as loss
from .objectives.predictions import token_logprobs as token_logprobs
from .objectives.registry import register_objective as register_objective
from .training.evaluation.evaluate import evaluate as evaluate
from .training.preview import batches as batches
from .training.train import train as train
from .verification.conformance import check as check
from .verification.parity import parity as parity
from .verification.suite import assert_conformance as assert_conformance

__version__: str
