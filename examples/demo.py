"""Trains a small transformer under dlinspect, and prints what each layer did. Run: make demo"""

import torch

import dlinspect
import python_manual
from tiny_transformer import TinyTransformer, next_byte_loss

STEPS = 100
COLUMNS = [
    ("output", "std"),
    ("output", "min"),
    ("output", "max"),
    ("gradient", "l2_norm"),
    ("weight", "std"),
    ("wgrad", "l2_norm"),
]


def print_table(values: dict[tuple[str, str, str], float]) -> None:
    layers = dict.fromkeys(layer for layer, _, _ in values)
    width = max(map(len, layers))
    print(" " * width + "".join(f"{tensor:>11}" for tensor, _ in COLUMNS))
    print("layer".ljust(width) + "".join(f"{stat:>11}" for _, stat in COLUMNS))
    for layer in layers:
        print(layer.ljust(width) + "".join(f"{values[(layer, *c)]:>#11.3g}" for c in COLUMNS))


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = python_manual.as_bytes()
    model = TinyTransformer().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    print(f"Training a 2-layer transformer on the Python manual, on {device}")
    with dlinspect.attach(model, optimizer=optimizer) as inspector:
        for step in range(STEPS):
            loss = next_byte_loss(model, python_manual.sample(tokens, 16, 65).to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 10 == 0 or step == STEPS - 1:
                bar = "#" * (20 * (step + 1) // STEPS)
                print(f"step {step:>3} [{bar:<20}] loss {loss.item():.3f}", flush=True)

    rows = dlinspect.read(inspector.run_dir)
    last = [row for row in rows if row["step"] == STEPS - 1]
    print(f"\nStep {STEPS - 1}, layer by layer:\n")
    print_table({(row["layer"], row["tensor"], row["stat"]): row["value"] for row in last})
    bad = sum(row["value"] for row in rows if row["stat"] in ("nan_count", "inf_count"))
    print(f"\n{len(rows):,} values over {STEPS} steps, and {bad:.0f} NaN or infinite elements.")
    print(f'Load them with pandas.DataFrame(dlinspect.read("{inspector.run_dir.parent.name}")).')


if __name__ == "__main__":
    main()
