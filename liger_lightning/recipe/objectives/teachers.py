"""Checks a teacher against the student before any weights load, and builds it beside the student."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from transformers import PreTrainedTokenizerBase

from ...ops._head import Head
from ...rewrite.runtime.head_inputs import HeadInputs
from ..config.parse import Notices
from ..config.schema import Model
from ..data.feed import Feed
from ..errors import RecipeError
from ..model import models
from ..model.models import LanguageModel
from ..model.quantisation import layers_to_pack
from ..model.spec import ModelSpec
from ..storage.pieces import StoredWeights


@dataclass
class Teacher(ModelSpec):
    """Describes a teacher. `renamed` has the student's added tokens whose ids mean something else to it."""

    renamed: dict[int, str] = field(default_factory=dict)
    moved: set[int] = field(default_factory=set)  # Those of them that the teacher has under another id.

    def check_tokens(self, feed: Feed) -> None:
        """Refuses the teacher unless the tokens on which it differs are spare ones that no row holds.

        Within a family, numbered spare tokens shift and get other names, which does no harm.
        """
        if feed.is_legacy or not self.renamed:
            return
        used = {index for tokenised in feed.sets for index in tokenised.ids_among(list(self.renamed))}
        named = {index for index in self.moved if not re.search(r"\d", self.renamed[index])}
        if wrong := sorted(used | named):
            listed = ", ".join(f"{self.renamed[index]!r} ({index})" for index in wrong[:5])
            raise RecipeError(
                f"`objective.teacher`: {self.settings.pretrained_model_name_or_path} has another vocabulary: "
                f"it has no such token, or another id, for the student's {listed}. "
                "Use a teacher with the student's tokenizer."
            )

    def build(self, device: torch.device, loaded: StoredWeights | None = None) -> LanguageModel:
        with _as_teacher():
            return super().build(device, loaded)


@contextmanager
def _as_teacher() -> Iterator[None]:
    try:
        yield
    except RecipeError as error:
        problem = str(error).removeprefix("`model.pretrained_model_name_or_path`: ")
        raise RecipeError(f"`objective.teacher`: {problem}") from None


def plan_teacher(
    name: str, student: ModelSpec, tokenizer: PreTrainedTokenizerBase, precision: str, notices: Notices
) -> Teacher:
    classes = student.classes
    model = Model(
        pretrained_model_name_or_path=name,
        pretrained=True,
        master_weights_dtype="bfloat16" if precision == "amp_bf16" else "float32",
        trust_remote_code=student.settings.trust_remote_code,
        use_auth_token=student.settings.use_auth_token,
    )
    with _as_teacher():
        config = models.load_config(model, Notices())
        skeleton = models.build_model(model, copy.deepcopy(config), torch.device("meta"))
        packed = layers_to_pack(skeleton, model, config)
    own, theirs = tokenizer.get_vocab(), models.find_tokenizer(name, model)
    width = len(skeleton.get_output_embeddings().weight)
    # Within a family, larger models pad their heads further.
    ordinary = own.items() - tokenizer.get_added_vocab().items()
    fits = width >= classes and ordinary <= theirs.get_vocab().items() if theirs else width == classes
    if not fits:
        tokens = "" if theirs is None else f" for {len(theirs):,} tokens"
        raise RecipeError(
            f"`objective.teacher`: {name} has another vocabulary ({width:,} outputs{tokens}; the student has "
            f"{classes:,} for {len(own):,}). Use a teacher with the student's tokenizer."
        )
    teacher = Teacher(model, config, skeleton, packed=packed)
    if theirs is None:
        notices.add("objective.teacher", f"{name} has no tokenizer, so its ids are taken to be the student's")
        return teacher
    ids = theirs.get_vocab()
    teacher.renamed = {index: token for token, index in own.items() if ids.get(token) != index}
    teacher.moved = {index for index, token in teacher.renamed.items() if token in ids}
    return teacher


def first_classes(inputs: HeadInputs, classes: int) -> tuple[torch.Tensor, Head]:
    """Returns the teacher's rows and head, without the padding of a head that is wider than the student's."""
    weight, bias = inputs.head[:2]
    if weight is None:
        return inputs.rows[..., :classes], inputs.head
    return inputs.rows, inputs.head._replace(
        weight=weight[:classes], bias=None if bias is None else bias[:classes]
    )
