"""Run a pretrained BERT encoder through padless's layers, and compare it with `transformers`.

    python scripts/check_encoder.py sentences.txt

Both embed the same sentences, one on each line, as the mean of their last states. `transformers`
gets them sorted by length, which leaves it little padding, and padless gets them in the file's
order. Tokenizing, sorting and padding are not timed.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import padless
from padless import Ragged
from padless.bench._harness import Settings, race

# The parts of a layer, by torch's names and by BERT's.
PARTS = {
    "self_attn.out_proj": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "linear1": "intermediate.dense",
    "linear2": "output.dense",
    "norm2": "output.LayerNorm",
}


class Encoder(nn.Module):
    """A `transformers.BertModel`, for inference on a Ragged of token ids."""

    def __init__(self, bert: Any) -> None:
        super().__init__()
        config = bert.config
        sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size
        layer = padless.nn.TransformerEncoderLayer(
            *sizes, activation=config.hidden_act, layer_norm_eps=config.layer_norm_eps
        )
        self.embeddings = bert.embeddings
        self.encoder = padless.nn.TransformerEncoder(layer, config.num_hidden_layers)
        for ours, theirs in zip(self.encoder.layers, bert.encoder.layer, strict=True):
            given, state = theirs.state_dict(), {}
            for kind in ("weight", "bias"):
                state |= {f"{to}.{kind}": given[f"{name}.{kind}"] for to, name in PARTS.items()}
                qkv = [given[f"attention.self.{name}.{kind}"] for name in ("query", "key", "value")]
                state[f"self_attn.in_proj_{kind}"] = torch.cat(qkv)
            ours.load_state_dict(state)

    def forward(self, ids: Ragged) -> Tensor:
        tables = self.embeddings
        x = tables.word_embeddings(ids) + tables.position_embeddings(ids.positions())
        x = tables.LayerNorm(x + tables.token_type_embeddings.weight[0])
        return padless.pool(self.encoder(x), "mean")


def embed_padded(bert: Any, ids: Tensor, real: Tensor) -> Tensor:
    states = bert(input_ids=ids, attention_mask=real).last_hidden_state
    return (states * real[..., None]).sum(1) / real.sum(1, keepdim=True)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", type=Path, help="a UTF-8 file with a sentence on each line")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--batch", type=int, default=32, help="sentences at a time")
    args = parser.parse_args()
    try:
        lines = args.sentences.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.sentences}: {error}")
    if not (sentences := [line for line in lines if line.strip()]):
        parser.error(f"{args.sentences} holds no sentence")
    if args.batch < 1:
        parser.error(f"--batch must be at least 1, got {args.batch}")

    bert = transformers.AutoModel.from_pretrained(args.model, add_pooling_layer=False).eval()
    if bert.config.model_type != "bert":
        parser.error(f"--model must be a BERT, but {args.model} is a {bert.config.model_type}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    ids = Ragged.from_list(tokenizer(sentences, truncation=True)["input_ids"])
    encoder, order = Encoder(bert).eval(), ids.lengths.argsort(stable=True)
    batches = [ids[at : at + args.batch] for at in range(0, len(ids), args.batch)]

    def padded(batches: list[Ragged]) -> Any:
        pairs = [(batch.to_padded(), torch.ones_like(batch).to_padded()) for batch in batches]
        return lambda: torch.cat([embed_padded(bert, *pair) for pair in pairs])

    calls = {
        "padless": lambda: torch.cat([encoder(batch) for batch in batches]),
        "transformers, sorted": padded([ids[rows] for rows in order.split(args.batch)]),
        "transformers, unsorted": padded(batches),
    }
    ours, theirs = calls["padless"]()[order], calls["transformers, sorted"]()
    print(f"{len(ids)} sentences, {len(ids.values)} tokens, {torch.get_num_threads()} threads")
    print(f"largest difference {(ours - theirs).abs().max():.1e}")
    print(f"least cosine {torch.cosine_similarity(ours.double(), theirs.double()).min():.10f}")
    times = race(calls, Settings(torch.device("cpu"), seconds=3))
    for name, ms in times.items():
        print(f"{name}: {ms:.0f} ms, {ms / times['padless']:.2f} times padless's")


if __name__ == "__main__":
    main()
