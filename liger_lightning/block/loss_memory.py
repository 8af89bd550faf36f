"""This module counts the bytes that a language model's loss holds."""

from torch import Tensor

from ..ops._chunked_head import FEW_CHUNKS, KERNEL_CHUNK_BYTES, most_rows


def _chunk_rows(head: Tensor, work: int) -> int:
    classes, width = head.shape
    return min(most_rows(width, not head.requires_grad), KERNEL_CHUNK_BYTES // (classes * work))


def adds_in_place(head: Tensor, tokens: int, work: int) -> bool:
    """Returns whether the fused loss adds a micro-batch's gradient straight into the head's `.grad`."""
    rows = min(1 << (tokens - 1).bit_length(), _chunk_rows(head, work))
    return head.requires_grad and tokens <= rows and rows * work <= head.shape[1] * head.itemsize


def loss_bytes(head: Tensor, tokens: int, stream: int, work: int, is_fused: bool = True) -> int:
    """Returns what the loss holds beside the layers' activations.

    `stream` is the bytes of a value in the residuals and in the head's weight, and `work` in the products.
    """
    classes, width = head.shape
    # The last norm's input and output, the rows that are scored and their gradient, and the head's cast.
    held = 2 * tokens * width * (stream + work) + (head.numel() * work if work < stream else 0)
    if not is_fused:  # Logits, then in fp32 their log-softmax and two gradients.
        return held + tokens * classes * (work + 12)
    rows = min(tokens, _chunk_rows(head, work))
    gradient = head.numel() * (4 if tokens > FEW_CHUNKS * rows else stream) if head.requires_grad else 0
    return held + rows * classes * work + gradient
