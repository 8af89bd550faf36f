"""Rows for each objective, and a plain float64 loop that trains on them one sequence at a time."""

import copy

import torch
import torch.nn.functional as F
import transformers

from tests.losses import papers
from tests.recipe.support import IN_ORDER, UNEVEN, save_tiny_model, tokenizer

TEXT = [row | {"response": row["response"][:30]} for row in UNEVEN]
PAIRS = [
    {"prompt": row["prompt"], "chosen": row["response"], "rejected": "y z" * (2 + 5 * (n % 3))}
    for n, row in enumerate(TEXT)
]
JUDGED = [
    {"prompt": row["prompt"] * (1 + n % 2), "completion": row["response"], "label": n % 4 != 1}
    for n, row in enumerate(TEXT)
]
# Two steps, of five rows and of four. A large eps makes the update show the gradient's size.
SETTINGS = [
    *IN_ORDER,
    "optimizer.lr=1e-2",
    "optimizer.eps=1e-3",
    "global_train_batch_size=5",
    "max_duration=3ba",
]
SETTINGS += ["device_train_microbatch_size=2"]
STEPS = [range(5), range(5, 9), range(5)]


def rows_for(name):
    return {"kto": JUDGED, "distill": TEXT, "medusa": TEXT}.get(name, PAIRS)


def save_teacher(folder, **settings):
    return save_tiny_model(folder, "granite", hidden_size=48, initializer_range=0.1, **settings)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).double()


def run(model, prompt, answer):
    """The logits, the last hidden states and the targets of one sequence, as batches of one."""
    encode = tokenizer().encode
    prompt, answer = encode(prompt), [*encode(answer, add_special_tokens=False), 1]
    output = model(torch.tensor([prompt + answer]), output_hidden_states=True)
    target = torch.tensor([[-100] * (len(prompt) - 1) + answer + [-100]])
    return output.logits, output.hidden_states[-1], target


def logprobs(model, prompt, answer):
    logits, _, target = run(model, prompt, answer)
    return papers.answers(logits, target)[0]


def paired(name, beta):
    def loss(model, start, rows):
        texts = [(PAIRS[row]["prompt"], PAIRS[row][side]) for side in ("chosen", "rejected") for row in rows]
        return papers.preference(name, *([logprobs(m, *x) for x in texts] for m in (model, start)), beta)

    return loss


def judged(partners):
    def loss(model, start, rows):
        own = [(JUDGED[row]["prompt"], JUDGED[row]["completion"]) for row in rows]
        mismatched = [(JUDGED[row]["prompt"], JUDGED[partners[row]]["completion"]) for row in rows]
        kl = sum((logprobs(model, *x) - logprobs(start, *x)).sum().item() for x in mismatched) / len(rows)
        answers = ([logprobs(m, *x) for x in own] for m in (model, start))
        return papers.kto(*answers, [JUDGED[row]["label"] for row in rows], kl, 0.1)

    return loss


def distilled(teacher_probabilities, kind="forward_kl", temperature=1.0, weight=0.5):
    """`teacher_probabilities(row)` is (1, length, classes), at the temperature."""

    def loss(model, start, rows):
        terms = []
        for row in rows:
            logits, _, target = run(model, *TEXT[row].values())
            theirs = teacher_probabilities(row).clamp_min(1e-200).log() * temperature
            soft = papers.divergence(logits, theirs, kind, temperature)[target != -100]
            terms.append((1 - weight) * temperature**2 * soft - weight * papers.answers(logits, target)[0])
        return torch.cat(terms).mean()

    return loss


def medusa_heads(model, count):
    width = model.config.hidden_size
    square, bias = torch.zeros(width, width).double(), torch.zeros(width).double()
    return [
        [x.detach().clone().requires_grad_() for x in (square, bias, model.lm_head.weight)]
        for _ in range(count)
    ]


def medusa(heads, trains_backbone):
    def loss(model, start, rows):
        total = count = 0
        for row in rows:
            logits, hidden, target = run(model, *TEXT[row].values())
            ahead = [F.linear(hidden + F.silu(F.linear(hidden, *head[:2])), head[2]) for head in heads]
            own = papers.medusa(ahead, target, 0.8) * (target != -100).sum()
            total += 0.2 * own - papers.answers(logits, target)[0].sum() if trains_backbone else own
            count += (target != -100).sum()
        return total / count

    return loss


def train(model, loss_of, parameters=None):
    """Each step's loss and gradient norm."""
    start, parameters = copy.deepcopy(model).requires_grad_(False), parameters or list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=1e-2, betas=(0.9, 0.95), eps=1e-3, weight_decay=0)
    losses, norms = [], []
    for rows in STEPS:
        optimizer.zero_grad()
        loss = loss_of(model, start, rows)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(parameters, 1.0).item())
        optimizer.step()
    return losses, norms
