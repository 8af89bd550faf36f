"""An ordinary Llama, written with the habits of remote code from the time of transformers 4.3x.

The family sweep loads it with `trust_remote_code`. It stands for models such as Yi (RMSNorm) and Orion
(LayerNorm), and shares no code with them. Its habits are what the sweep tests, so keep them: a rotary cache
that grows, shape checks that raise, branches on `pretraining_tp`, tuples as outputs, and an inline loss.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.activations import ACT2FN
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

KeysAndValues = tuple[Tensor, Tensor]


class OlderLlamaConfig(PretrainedConfig):
    model_type = "older_llama"

    def __init__(
        self,
        vocab_size: int = 160,
        hidden_size: int = 64,
        intermediate_size: int = 96,
        num_hidden_layers: int = 4,
        num_attention_heads: int = 4,
        num_key_value_heads: int = 2,
        max_position_embeddings: int = 4096,
        hidden_act: str = "silu",
        layer_norm: bool = False,
        rms_norm_eps: float = 1e-5,
        pretraining_tp: int = 1,
        four_axis_tables: bool = False,
        use_cache: bool = True,
        **others: Any,
    ) -> None:
        self.vocab_size, self.hidden_size, self.intermediate_size = vocab_size, hidden_size, intermediate_size
        self.num_attention_heads, self.num_key_value_heads = num_attention_heads, num_key_value_heads
        self.num_hidden_layers, self.max_position_embeddings = num_hidden_layers, max_position_embeddings
        self.hidden_act, self.layer_norm, self.rms_norm_eps = hidden_act, layer_norm, rms_norm_eps
        self.pretraining_tp, self.use_cache = pretraining_tp, use_cache
        self.four_axis_tables = four_axis_tables  # The oldest code gives cos and sin two leading axes.
        super().__init__(**{"tie_word_embeddings": False, "pad_token_id": 0} | others)


class OlderRMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.ones(width)), eps

    def forward(self, hidden_states: Tensor) -> Tensor:
        wide = hidden_states.float()
        scale = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)
        return self.weight * (wide * scale).to(hidden_states.dtype)


def make_norm(config: OlderLlamaConfig) -> nn.Module:
    return (nn.LayerNorm if config.layer_norm else OlderRMSNorm)(config.hidden_size, config.rms_norm_eps)


class OlderRotaryEmbedding(nn.Module):
    def __init__(self, dim: int, positions: int) -> None:
        super().__init__()
        self.register_buffer("inv_freq", 1e4 ** -(torch.arange(0, dim, 2).float() / dim), persistent=False)
        self._fill_cache(positions, torch.get_default_dtype())

    def _fill_cache(self, positions: int, dtype: torch.dtype) -> None:
        self.max_seq_len_cached = positions
        steps = torch.arange(positions, device=self.inv_freq.device, dtype=self.inv_freq.dtype)
        angles = torch.outer(steps, self.inv_freq).repeat(1, 2)
        self.register_buffer("cos_cached", angles.cos().to(dtype), persistent=False)
        self.register_buffer("sin_cached", angles.sin().to(dtype), persistent=False)

    def forward(self, x: Tensor, seq_len: int) -> tuple[Tensor, Tensor]:
        if seq_len > self.max_seq_len_cached:
            self._fill_cache(seq_len, x.dtype)
        return self.cos_cached[:seq_len].to(x.dtype), self.sin_cached[:seq_len].to(x.dtype)


def rotate_half(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], dim=-1)


def apply_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor
) -> tuple[Tensor, Tensor]:
    cos, sin = (table.squeeze(1).squeeze(0)[position_ids].unsqueeze(1) for table in (cos, sin))
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


def repeat_kv(x: Tensor, times: int) -> Tensor:
    if times == 1:
        return x
    rows, heads, length, width = x.shape
    return x.unsqueeze(2).expand(rows, heads, times, length, width).reshape(rows, -1, length, width)


def by_output_slices(x: Tensor, linear: nn.Linear, slices: int) -> Tensor:
    """Multiplies as the ranks of a tensor-parallel run did, where each held some outputs."""
    return torch.cat([F.linear(x, part) for part in linear.weight.chunk(slices, 0)], dim=-1)


def by_input_slices(x: Tensor, linear: nn.Linear, slices: int) -> Tensor:
    """Multiplies as the ranks of a tensor-parallel run did, where each held some inputs."""
    return sum(map(F.linear, x.chunk(slices, -1), linear.weight.chunk(slices, 1)))


class OlderMLP(nn.Module):
    def __init__(self, config: OlderLlamaConfig) -> None:
        super().__init__()
        self.config, self.act_fn = config, ACT2FN[config.hidden_act]
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.config.pretraining_tp > 1:
            slices = self.config.pretraining_tp
            gate, up = by_output_slices(x, self.gate_proj, slices), by_output_slices(x, self.up_proj, slices)
            return by_input_slices(self.act_fn(gate) * up, self.down_proj, slices)
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class OlderAttention(nn.Module):
    def __init__(self, config: OlderLlamaConfig) -> None:
        super().__init__()
        self.config, self.hidden_size = config, config.hidden_size
        self.num_heads, self.num_key_value_heads = config.num_attention_heads, config.num_key_value_heads
        self.num_key_value_groups = self.num_heads // self.num_key_value_heads
        self.head_dim = self.hidden_size // self.num_heads
        self.q_proj = nn.Linear(self.hidden_size, self.hidden_size, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, self.num_key_value_heads * self.head_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, self.num_key_value_heads * self.head_dim, bias=False)
        self.o_proj = nn.Linear(self.hidden_size, self.hidden_size, bias=False)
        self.rotary_emb = OlderRotaryEmbedding(self.head_dim, config.max_position_embeddings)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_value: KeysAndValues | None = None,
        output_attentions: bool = False,
        use_cache: bool = False,
    ) -> tuple[Tensor, Tensor | None, KeysAndValues | None]:
        rows, length, _ = hidden_states.size()
        if self.config.pretraining_tp > 1:
            q, k, v = (
                by_output_slices(hidden_states, linear, self.config.pretraining_tp)
                for linear in (self.q_proj, self.k_proj, self.v_proj)
            )
        else:
            q, k, v = self.q_proj(hidden_states), self.k_proj(hidden_states), self.v_proj(hidden_states)
        q = q.view(rows, length, self.num_heads, self.head_dim).transpose(1, 2)
        k = k.view(rows, length, self.num_key_value_heads, self.head_dim).transpose(1, 2)
        v = v.view(rows, length, self.num_key_value_heads, self.head_dim).transpose(1, 2)

        keys = k.shape[-2]
        if past_key_value is not None:
            keys += past_key_value[0].shape[-2]
        cos, sin = self.rotary_emb(v, seq_len=keys)
        if self.config.four_axis_tables:
            cos, sin = cos[None, None], sin[None, None]
        q, k = apply_rotary_pos_emb(q, k, cos, sin, position_ids)
        if past_key_value is not None:
            k, v = torch.cat([past_key_value[0], k], dim=2), torch.cat([past_key_value[1], v], dim=2)
        present = (k, v) if use_cache else None
        k, v = repeat_kv(k, self.num_key_value_groups), repeat_kv(v, self.num_key_value_groups)

        scores = torch.matmul(q, k.transpose(2, 3)) / math.sqrt(self.head_dim)
        if scores.size() != (rows, self.num_heads, length, keys):
            raise ValueError(f"The scores have the wrong shape: {scores.size()}.")
        if attention_mask is not None:
            if attention_mask.size() != (rows, 1, length, keys):
                raise ValueError(f"The mask is {attention_mask.size()}, not {(rows, 1, length, keys)}.")
            scores = scores + attention_mask
        weights = F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype)
        mixed = torch.matmul(weights, v)
        if mixed.size() != (rows, self.num_heads, length, self.head_dim):
            raise ValueError(f"The heads' outputs have the wrong shape: {mixed.size()}.")
        mixed = mixed.transpose(1, 2).contiguous().reshape(rows, length, self.hidden_size)
        if self.config.pretraining_tp > 1:
            output = by_input_slices(mixed, self.o_proj, self.config.pretraining_tp)
        else:
            output = self.o_proj(mixed)
        return output, weights if output_attentions else None, present


class OlderDecoderLayer(nn.Module):
    def __init__(self, config: OlderLlamaConfig) -> None:
        super().__init__()
        self.self_attn, self.mlp = OlderAttention(config), OlderMLP(config)
        self.ln1, self.ln2 = make_norm(config), make_norm(config)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_value: KeysAndValues | None = None,
        output_attentions: bool = False,
        use_cache: bool = False,
    ) -> tuple[Any, ...]:
        attended, weights, present = self.self_attn(
            hidden_states=self.ln1(hidden_states),
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_value=past_key_value,
            output_attentions=output_attentions,
            use_cache=use_cache,
        )
        hidden_states = hidden_states + attended
        outputs = (hidden_states + self.mlp(self.ln2(hidden_states)),)
        if output_attentions:
            outputs += (weights,)
        if use_cache:
            outputs += (present,)
        return outputs


class OlderPreTrainedModel(PreTrainedModel):
    config_class = OlderLlamaConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | nn.Embedding):
            module.weight.data.normal_(std=0.02)


def additive_mask(attention_mask: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    """Returns a mask of four axes for the last `length` columns, causal and without the padding."""
    rows, keys = attention_mask.shape
    hidden = (attention_mask == 0)[:, None, None, :].expand(rows, 1, length, keys)
    if length > 1:
        hidden = hidden | hidden.new_ones(length, keys).triu(keys - length + 1)
    return hidden.to(dtype).masked_fill(hidden, torch.finfo(dtype).min)


class OlderLlamaModel(OlderPreTrainedModel):
    def __init__(self, config: OlderLlamaConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList([OlderDecoderLayer(config) for _ in range(config.num_hidden_layers)])
        self.norm = make_norm(config)
        self.gradient_checkpointing = False
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.embed_tokens

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: tuple[KeysAndValues, ...] | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Give input_ids or inputs_embeds, and not both.")
        checkpoints = self.gradient_checkpointing and self.training
        use_cache = not checkpoints and (self.config.use_cache if use_cache is None else use_cache)
        hidden_states = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        (rows, length, _), device = hidden_states.shape, hidden_states.device
        past = 0 if past_key_values is None else past_key_values[0][0].shape[2]
        if position_ids is None:
            position_ids = torch.arange(past, past + length, device=device).unsqueeze(0)
        position_ids = position_ids.view(-1, length).long()
        if attention_mask is None:
            attention_mask = torch.ones(rows, past + length, dtype=torch.bool, device=device)
        attention_mask = additive_mask(attention_mask, length, hidden_states.dtype)

        states, attentions, presents = (), (), ()
        for index, layer in enumerate(self.layers):
            if output_hidden_states:
                states += (hidden_states,)
            if checkpoints:
                arguments = hidden_states, attention_mask, position_ids, None, output_attentions
                outputs = torch.utils.checkpoint.checkpoint(layer, *arguments, use_reentrant=True)
            else:
                outputs = layer(
                    hidden_states,
                    attention_mask=attention_mask,
                    position_ids=position_ids,
                    past_key_value=None if past_key_values is None else past_key_values[index],
                    output_attentions=output_attentions,
                    use_cache=use_cache,
                )
            hidden_states = outputs[0]
            if output_attentions:
                attentions += (outputs[1],)
            if use_cache:
                presents += (outputs[2 if output_attentions else 1],)
        hidden_states = self.norm(hidden_states)
        output = BaseModelOutputWithPast(
            last_hidden_state=hidden_states,
            past_key_values=presents or None,
            hidden_states=(*states, hidden_states) if output_hidden_states else None,
            attentions=attentions or None,
        )
        return output.to_tuple() if return_dict is False else output


class OlderLlamaForCausalLM(OlderPreTrainedModel):
    def __init__(self, config: OlderLlamaConfig) -> None:
        super().__init__(config)
        self.model = OlderLlamaModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embed_tokens

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: tuple[KeysAndValues, ...] | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=past_key_values,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            output_attentions=output_attentions,
            output_hidden_states=output_hidden_states,
        )
        if self.config.pretraining_tp > 1:
            logits = by_output_slices(outputs[0], self.lm_head, self.config.pretraining_tp)
        else:
            logits = self.lm_head(outputs[0])
        logits, loss = logits.float(), None
        if labels is not None:
            predictions = logits[..., :-1, :].contiguous().view(-1, self.config.vocab_size)
            targets = labels[..., 1:].contiguous().view(-1).to(predictions.device)
            loss = nn.CrossEntropyLoss()(predictions, targets)
        output = CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            past_key_values=outputs.past_key_values,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
        )
        return output.to_tuple() if return_dict is False else output
