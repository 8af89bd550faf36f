"""Prompts and rewards for GRPO, and a plain float64 loop that trains on the replies that a run sampled."""

import copy
import json
import statistics

import torch
import transformers

from tests.recipe.support import IN_ORDER, data, pretrained, save_tiny_model, tokenizer

ROWS = [{"prompt": f"Count {n}:" + " go" * (n % 3) * 2, "Target": 3 + n % 4} for n in range(7)]
ENDS, GENERATIONS, MOST_TOKENS = list(range(1, 90)), 4, 7
CALLS = []  # The arguments of each call of `remainder`.
FAILS_AFTER = None
encode = tokenizer().encode


def remainder(prompts, completions, completion_ids, Target, trainer_state, **_):
    CALLS.append({"prompts": prompts, "completions": completions, "ids": completion_ids, "targets": Target})
    if trainer_state.global_step == FAILS_AFTER:
        raise ZeroDivisionError("no luck")
    return [None if ids[0] % 7 == 0 else sum(ids) % n for ids, n in zip(completion_ids, Target, strict=True)]


def brevity(completion_ids, **_):
    return [None if ids[0] % 14 == 0 or ids[0] % 5 == 0 else 1 / len(ids) for ids in completion_ids]


def save_model(folder, kind="llama", **changes):
    """Its replies end after a few tokens, since a sixth of the vocabulary ends one."""
    save_tiny_model(folder, kind, initializer_range=0.15, **changes)
    transformers.GenerationConfig(eos_token_id=ENDS).save_pretrained(folder)
    return folder


def settings(model, rows, **keys):
    """A step has three prompts, and its microbatches cut through their groups."""
    rewards = {"rewards": [f"{__name__}:remainder", f"{__name__}:brevity"], "reward_weights": [1, 0.5]}
    keys = {"name": "grpo", "generations": GENERATIONS, "max_new_tokens": MOST_TOKENS} | rewards | keys
    sizes = ["global_train_batch_size=3", "device_train_microbatch_size=5", "max_duration=3ba"]
    optimizer = ["optimizer.lr=1e-2", "optimizer.eps=1e-3"]
    return [*IN_ORDER, *optimizer, *sizes, *pretrained(model), data(rows), f"objective={json.dumps(keys)}"]


def _rewards(call):
    first = [None if x[0] % 7 == 0 else sum(x) % n for x, n in zip(call["ids"], call["targets"], strict=True)]
    pairs = zip(first, brevity(call["ids"]), strict=True)
    return [None if a is None and b is None else (a or 0) + 0.5 * (b or 0) for a, b in pairs]


def _advantages(rewards, scaling):
    def given(values):
        return [x for x in values if x is not None]

    found = []
    for number, reward in enumerate(rewards):
        group = given(rewards[number - number % GENERATIONS :][:GENERATIONS])
        if reward is None or len(group) < 2:
            found.append(0.0)
            continue
        spread = statistics.stdev(given(rewards) if scaling == "batch" else group) + 1e-4
        found.append((reward - statistics.fmean(group)) / (1 if scaling == "none" else spread))
    return found


def _distributions(model, prompt, reply, temperature):
    ids = encode(prompt)
    logits = model(torch.tensor([ids + reply])).logits[0, len(ids) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def train(model, calls, beta=0, temperature=1, loss_type="dapo", iterations=1, epsilon=0.2, **keys):
    """Returns each step's metrics. It runs one reply at a time, by the formulas of the papers."""
    reference, history = copy.deepcopy(model), []
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-2, betas=(0.9, 0.95), eps=1e-3, weight_decay=0)
    for step in range(3):
        if step % iterations == 0:
            call, drawer = calls[step // iterations], copy.deepcopy(model)
        rewards = _rewards(call)
        gains, terms, entropies, kls, clipped = (
            _advantages(rewards, keys.get("scale_rewards")),
            [],
            [],
            [],
            [],
        )
        for prompt, reply, gain in zip(call["prompts"], call["ids"], gains, strict=True):
            tables = [_distributions(x, prompt, reply, temperature) for x in (model, drawer, reference)]
            now, old, start = (table[range(len(reply)), reply] for table in tables)
            entropies.append(-(tables[0].exp() * tables[0]).sum(1))
            if keys.get("mask_truncated_completions") and reply[-1] not in ENDS:
                continue
            gap = now - old.detach()
            ratio = (gap.mean(0, True) if keys.get("importance_sampling_level") == "sequence" else gap).exp()
            bounded = ratio.clamp(1 - epsilon, 1 + keys.get("epsilon_high", epsilon))
            kls.append(((start.detach() - now).exp() - (start.detach() - now) - 1) * gap.exp())
            clipped.append((bounded * gain < ratio * gain).double())
            terms.append(beta * kls[-1] - torch.minimum(ratio * gain, bounded * gain))
        loss = {
            "dapo": torch.cat(terms).mean(),
            "grpo": sum(x.mean() for x in terms) / len(gains),
            "dr_grpo": torch.cat(terms).sum() / (len(gains) * MOST_TOKENS),
        }[loss_type]
        optimizer.zero_grad()
        loss.backward()
        groups = [
            [x for x in rewards[n:][:GENERATIONS] if x is not None] for n in range(0, len(gains), GENERATIONS)
        ]
        history.append(
            {
                "loss": loss.item(),
                "grad_norm": torch.nn.utils.clip_grad_norm_(trained, 1.0).item(),
                "reward": statistics.fmean(x for group in groups for x in group),
                "reward_std": statistics.fmean(statistics.stdev(x) if x[1:] else 0 for x in groups),
                "length": statistics.fmean(map(len, call["ids"])),
                "cut_off": statistics.fmean(reply[-1] not in ENDS for reply in call["ids"]),
                "entropy": torch.cat(entropies).mean().item(),
                "clip_ratio": torch.cat(clipped).mean().item(),
            }
            | ({"kl": torch.cat(kls).mean().item()} if beta else {})
        )
        optimizer.step()
    return history
