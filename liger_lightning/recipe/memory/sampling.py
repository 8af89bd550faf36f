"""Estimates what the sampling of a step's replies takes beside the weights and the optimizer's state."""

from ...block.memory import AttentionMemory
from ...rewrite.discovery.widths import layer_widths, main_layers
from ..objectives.grpo.batching import GroupBatching
from .peak import StepShape

# Drawing a token holds about this many fp32 numbers for each word of the vocabulary.
_COPIES_OF_LOGITS = 4


def sampling_bytes(step: StepShape, batching: GroupBatching) -> int:
    """Returns the bytes for one rank, if every prompt is the longest and no reply ends early."""
    model, replies = step.model.skeleton, batching.rows_per_rank
    # Our decoding step stores a prompt once for its group, and transformers once for each reply.
    is_ours = step.fuses_block and step.shards == 1 and not step.placement.offloaded_share
    prompts = batching.prompts_per_rank if is_ours else replies
    tokens = prompts * (batching.train.longest - 1) + replies * batching.max_new_tokens
    keys_and_values = sum(
        x.qkv - x.mixed for x in layer_widths(model) if isinstance(x.mixer, AttentionMemory)
    )
    weights = {*model.get_output_embeddings().parameters()}
    weights.update(x for layer in main_layers(model) for x in layer.parameters())
    rounded = sum(x.numel() for x in weights - step.model.packed_weights if x.itemsize > step.work)
    is_rounded_anew = step.is_rounded_as_gathered or step.placement.offloaded_share
    logits = 4 * _COPIES_OF_LOGITS * replies * len(model.get_output_embeddings().weight)
    return step.work * (tokens * keys_and_values + (0 if is_rounded_anew else rounded)) + logits
