"""Each loss as its paper writes it, on full logits and one answer at a time."""

import torch

from tests.ops.compare import wide


def logits_of(hidden, weight, bias=None, scale=1.0, cap=None):
    z = wide(torch.nn.functional.linear(hidden, weight, bias)) * scale
    return z if cap is None else cap * (z / cap).tanh()


def divergence(student, teacher, kind, temperature=1.0, beta=0.5):
    """Of each row. "jsd" is equation 1 of Agarwal et al., On-Policy Distillation of Language Models."""
    p, q = (student / temperature).softmax(-1), (teacher.detach() / temperature).softmax(-1)

    def kl(a, b):
        return (a * (a / b).log()).sum(-1)

    if kind == "jsd":
        mixture = beta * q + (1 - beta) * p
        return beta * kl(q, mixture) + (1 - beta) * kl(p, mixture)
    return {"forward_kl": kl(q, p), "reverse_kl": kl(p, q), "tv": (p - q).abs().sum(-1) / 2}[kind]


def answers(logits, target):
    """For each row, the log-probabilities of its targets."""
    return [
        row.log_softmax(-1)[ids != -100].gather(1, ids[ids != -100, None])[:, 0]
        for row, ids in zip(logits, target, strict=True)
    ]


def _softplus(x):
    return (1 + x.exp()).log()


def pair_loss(name, chosen, rejected, chosen_reference, rejected_reference, beta, gamma=0.5):
    ratios = chosen - chosen_reference, rejected - rejected_reference
    odds = [x.mean().exp() / (1 - x.mean().exp()) for x in (chosen, rejected)]
    return {
        "sigmoid": _softplus(-beta * (ratios[0].sum() - ratios[1].sum())),
        "hinge": (1 - beta * (ratios[0].sum() - ratios[1].sum())).clamp_min(0),
        "ipo": (ratios[0].mean() - ratios[1].mean() - 1 / (2 * beta)) ** 2,
        "simpo": _softplus(gamma - beta * (chosen.mean() - rejected.mean())),
        "cpo": _softplus(-beta * (chosen.sum() - rejected.sum())),
        "orpo": beta * _softplus(-(odds[0] / odds[1]).log()),
    }[name]


def preference(name, policy, reference, beta):
    """The mean over pairs. `policy` and `reference` are lists from `answers`, the chosen ones first."""
    n = len(policy) // 2
    pairs = [
        pair_loss(name, policy[i], policy[n + i], reference[i], reference[n + i], beta) for i in range(n)
    ]
    return torch.stack(pairs).mean() - (torch.cat(policy[:n]).mean() if name in ("cpo", "orpo") else 0)


def kto(policy, reference, desirable, kl, beta, weights=(1.0, 1.0)):
    losses = []
    for ours, theirs, good in zip(policy, reference, desirable, strict=True):
        gain, weight = beta * ((ours - theirs).sum() - max(kl, 0)), weights[0 if good else 1]
        losses.append(weight - weight * (gain if good else -gain).sigmoid())
    return torch.stack(losses).mean()


def medusa(logits_by_head, target, decay):
    total = 0
    for k, logits in enumerate(logits_by_head, 1):
        total = total - decay**k * torch.cat(answers(logits[:, :-k], target[:, k:])).sum()
    return total / (target != -100).sum()
