"""Lists each card's peak for dense 16-bit matrix products, as its maker states it."""

import re

# TFLOP/s. Every word of a key must be in the card's name; the first key that fits wins.
_PEAKS = {
    "GB300": 2500.0,
    "GB200": 2500.0,
    "B300": 2250.0,
    "B200": 2250.0,
    "GH200": 989.0,
    "H200 NVL": 835.0,
    "H200": 989.0,
    "H100 NVL": 835.0,
    "H100 PCIE": 756.0,
    "H100": 989.0,
    "H20": 148.0,  # From press reports, not from a sheet of NVIDIA's.
    "H800 PCIE": 756.0,
    "H800": 989.0,
    "A100": 312.0,
    "A800": 312.0,
    "A40": 149.7,
    "A10G": 70.0,
    "A10": 125.0,
    "L40S": 362.0,
    "L40": 181.0,
    "L4": 121.0,
    "V100 PCIE": 112.0,
    "V100": 125.0,
    "T4": 65.0,
    "RTX A6000": 154.8,
    # GeForce cards at their rate with sums in fp32, which is what PyTorch asks for.
    "RTX 5090": 209.5,
    "RTX 4090": 165.2,
    "RTX 3090 TI": 80.0,
    "RTX 3090": 71.0,
    "MI355X": 2500.0,
    "MI350X": 2300.0,
    "MI325X": 1307.4,
    "MI300X": 1307.4,
    "MI300A": 980.6,
    # Each of these two shows as two devices, with half the card's peak each.
    "MI250X": 191.5,
    "MI250": 181.0,
    "MI210": 181.0,
}
# A slice of a card, or a slower part that shares its name.
_UNKNOWN = {"MIG", "LAPTOP"}


def peak_flops(card_name: str) -> float | None:
    """Returns the card's peak in FLOP/s, or None if it is unknown."""
    words = set(re.split(r"[^A-Z0-9]+", card_name.upper()))
    if words & _UNKNOWN:
        return None
    return next((peak * 1e12 for key, peak in _PEAKS.items() if words.issuperset(key.split())), None)
