"""A small decoder that trains with fused_norm_rope and generates through a paged cache.

    python examples/paged_decoder.py

It learns to repeat a sequence, which takes knowing positions. Then it continues prompts of
different lengths in one batch, and checks the tokens against recomputing everything at each step.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from fused_rope import fused_norm_rope, fused_rope_to_cache

VOCABULARY, WIDTH, LAYERS = 16, 64, 2
HEADS, KV_HEADS, HEAD_DIM, BASE = 4, 2, 16, 100.0
PERIOD, LENGTH, BLOCK_SIZE = 5, 24, 4


@dataclass
class Step:
    """Where a batch of new tokens belongs in the paged caches."""

    positions: Tensor  # [B, S], negative for padding
    block_table: Tensor  # [B, blocks of a sequence]: which blocks each sequence owns

    def slots(self) -> Tensor:
        blocks = self.block_table.gather(1, self.positions.clamp(min=0) // BLOCK_SIZE)
        return torch.where(
            self.positions < 0, -1, blocks * BLOCK_SIZE + self.positions % BLOCK_SIZE
        )


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(
            nn.RMSNorm(WIDTH), nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM)
        )
        self.q_weight = nn.Parameter(torch.ones(HEAD_DIM))
        self.k_weight = nn.Parameter(torch.ones(HEAD_DIM))
        self.out = nn.Linear(HEADS * HEAD_DIM, WIDTH)
        self.mlp = nn.Sequential(
            nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, step: Step | None, cache: Tensor | None) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, HEAD_DIM)).split([HEADS, KV_HEADS, KV_HEADS], 2)
        mask = None
        if step is None or cache is None:
            q, k = fused_norm_rope(q, k, self.q_weight, self.k_weight, base=BASE)
        else:
            # The buffer is [blocks, H, block_size, 2 * D], and these are views of it.
            k_cache, v_cache = cache.transpose(1, 2).split(HEAD_DIM, -1)
            q = fused_rope_to_cache(
                q, k, v, k_cache, v_cache, step.slots(),
                q_weight=self.q_weight, k_weight=self.k_weight, base=BASE, positions=step.positions,
            )  # fmt: skip
            # A paged attention kernel would read the blocks where they are.
            k, v = (c[step.block_table].flatten(1, 2) for c in (k_cache, v_cache))
            seen = torch.arange(k.shape[1], device=x.device)
            mask = seen <= step.positions.clamp(min=0)[:, None, :, None]
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        y = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(x)
        return result


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(
        self, tokens: Tensor, step: Step | None = None, caches: Tensor | None = None
    ) -> Tensor:
        x = self.embedding(tokens)
        for i, layer in enumerate(self.layers):
            x = layer(x, step, None if caches is None else caches[i])
        logits: Tensor = self.head(x)
        return logits


def repeating(batch: int) -> Tensor:
    return torch.randint(VOCABULARY, (batch, PERIOD))[:, torch.arange(LENGTH) % PERIOD]


def train(model: Decoder, device: str) -> float:
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(150):
        tokens = repeating(16).to(device)
        logits = model(tokens[:, :-1])
        loss = cross_entropy(logits[:, PERIOD - 1 :].mT, tokens[:, PERIOD:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


@torch.inference_mode()
def generate_paged(model: Decoder, prompts: list[Tensor], count: int) -> Tensor:
    device, blocks = prompts[0].device, len(prompts) * LENGTH // BLOCK_SIZE
    caches = torch.zeros(LAYERS, blocks, KV_HEADS, BLOCK_SIZE, 2 * HEAD_DIM, device=device)
    block_table = torch.randperm(blocks, device=device).view(len(prompts), -1)
    tokens = nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
    padding = torch.tensor([[tokens.shape[1] - len(prompt)] for prompt in prompts], device=device)
    positions = torch.arange(tokens.shape[1], device=device) - padding
    generated = []
    for _ in range(count):
        tokens = model(tokens, Step(positions, block_table), caches)[:, -1:].argmax(-1)
        positions = positions[:, -1:] + 1
        generated.append(tokens)
    return torch.cat(generated, 1)


@torch.inference_mode()
def generate_by_recomputing(model: Decoder, tokens: Tensor, count: int) -> Tensor:
    for _ in range(count):
        tokens = torch.cat((tokens, model(tokens[None])[0, -1:].argmax(-1)))
    return tokens[-count:]


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Decoder().to(device)
    print(f"loss after training: {train(model, device):.3f}")
    lengths, count = (5, 7, 11), 12
    sequences = repeating(len(lengths)).to(device)
    prompts = [tokens[:length] for tokens, length in zip(sequences, lengths, strict=True)]
    for prompt, whole, paged in zip(
        prompts, sequences, generate_paged(model, prompts, count), strict=True
    ):
        print(prompt.tolist(), "->", paged.tolist())
        if not torch.equal(paged, generate_by_recomputing(model, prompt, count)):
            raise SystemExit("the paged cache gave other tokens than recomputing did")
        if not torch.equal(paged, whole[len(prompt) :][:count]):
            raise SystemExit("the model has not learned to repeat")
    print("the paged cache and recomputing give the same tokens")


if __name__ == "__main__":
    main()
