"""This table is the one place that puts in words why a batch does not take the fast path."""

from enum import Enum

_ALWAYS = "unpad='always' if nothing reads pad positions"
_WHOLE_ROWS = "Turn sequence parallelism off"


class Reason(Enum):
    """Each value completes "because ...", and then names the fix. `{}` stands for a detail."""

    # With these, the backbone's own code must get the call as it is.
    NOT_FLAT = "the mask or the positions do not have one value for each token. Pass a 2-D attention_mask"
    POSITIONS_JUMP = "position_ids break off to something other than 0. Start each packed example at 0"
    CACHE = f"a cache is expected. Pass none, and pass a language model's labels or use {_ALWAYS}"
    ATTENTION_WEIGHTS = "the config asks for attention weights. Turn output_attentions off"
    ARGUMENT = "the call has the argument {}. Leave it out"
    ATTENTION_REPLACED = "something has replaced PyTorch's attention function. Undo that patch"
    NOT_RECOGNISED = "they were not recognised: {}"
    # With these, values at pad positions matter inside the model.
    LAYERS_HOOKED = "a hook watches them, or a function wraps a forward in them. Remove it"
    PAD_PREDICTS = (
        "a target is predicted from a pad position. Set to -100 the labels of the padding, and that of a "
        "left-padded row's first token"
    )
    LEFT_PADDING = "this model's tokens see the padding before them. Pad on the right"
    LINEAR = "{}. Use another kind of adapter or linear layer, or batches without padding"
    # With these, something may read the values at pad positions afterwards.
    UNPAD_OFF = "unpad=False, and a block does not compute pad positions. Use unpad=True"
    KEEP_LOGITS = f"full logits are kept, those at pad positions too. Use {_ALWAYS}"
    NO_LABELS = f"the call has no labels for a language model's loss. Pass them, or use {_ALWAYS}"
    OWN_LOSS = f"the loss is not the usual next-token one. Use {_ALWAYS}"
    OTHER_HEAD = f"its head is not a language model's. Use {_ALWAYS}"
    HEAD_MIXES = "the head may mix tokens, those of the padding too. Use a plain linear head"
    LABELS_DO_NOT_FIT = "the labels do not fit the batch. Give each token a class or -100"
    OUTPUT_HOOKED = f"a hook reads their output. Use {_ALWAYS}"
    HIDDEN_STATES = f"hidden states are asked for. Use {_ALWAYS}"
    LOSS_READS_PADDING = "the loss reads pad positions. Mask the padding out of it"
    NO_RERUN = f"their pad positions could not be computed later. Use {_ALWAYS}"
    RERUN = "the values at pad positions were asked for"
    # With these, ranks cannot share each row.
    NO_BACKBONE = "it has no single language model with rewritten layers. Leave unpad and block on"
    WRAPPED = f"a wrapper round its layers, as for images, may build masks of its own. {_WHOLE_ROWS}"
    OTHER_MIXER = f"{{}} does not run on our attention, as with a scan or attention dropout. {_WHOLE_ROWS}"
    NEEDS_WHOLE_ROWS = f"the model's own code builds its masks or positions from whole rows. {_WHOLE_ROWS}"
    LOSS_NOT_A_MEAN = f"the loss is not a mean over next tokens. {_WHOLE_ROWS}"
    LINEAR_MIXES = "{}. Use another kind of adapter or linear layer"
    ROUTER_LOSS = "a router's loss is no sum over the ranks' tokens. Turn output_router_logits off"
    HEADS_DO_NOT_DIVIDE = "its {} attention heads do not divide among them. Use a number of ranks that does"
    POSITIONS_UNKNOWN = "padding comes before a token. Pad on the right, or pass position_ids"
    BATCHES_DIFFER = "they were given different batches. Give each rank of a group the same one"

    @property
    def was_asked_for(self) -> bool:
        """Returns whether the user has chosen this, so that it earns no warning and no `strict` error."""
        return self in (Reason.UNPAD_OFF, Reason.KEEP_LOGITS, Reason.NO_RERUN, Reason.RERUN)

    def words(self, detail: str = "") -> str:
        return self.value.format(detail)


class NotShared(Enum):
    """Each value says why no tokens were shared between examples. It completes "because ..."."""

    OFF = "share_prefixes or unpad is off"
    FEW = "too few tokens open several examples alike"
    NO_IDS = "the language model is given embeddings, and no input_ids"
    FRACTIONS = "position_ids are not whole numbers"
    NO_MASK = "the ids are read only with a mask or positions. Pass an attention_mask"
    HOLES = "a row has padding between its tokens"
    PADDING = "the layers kept their padding"
    UNPACKED = "this model needs a row for each packed example. Do not pack"
    WHOLE_ROWS = "ranks share each row"
    OTHER_INPUTS = "rows may differ in {}"
    HIDDEN_STATES = "hidden states are asked for"
    HOOKED = "a hook on {} may make rows differ, as noise does"
    FOREIGN = "{} has code that is not a known library's, and may make rows differ"
    RANDOM = "{} draws random numbers for each row. Turn its dropout or its noise off"
    MODEL = "{}"

    def words(self, detail: str = "") -> str:
        return self.value.format(detail)
