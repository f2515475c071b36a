"""Train a BiLSTM part-of-speech tagger, with no padding anywhere.

    python examples/tagger.py en_ewt-ud-train.conllu en_ewt-ud-test.conllu

A file is CoNLL-U, or has a word, a tab and a tag on each line, with no header. Further columns are
ignored, and a blank line ends a sentence. It is UTF-8, and may be gzipped.
"""

import argparse
import random
import re
import sys
import time
import unicodedata
import zlib
from collections import Counter
from pathlib import Path

import torch
from torch import nn

import padless
from padless import Ragged

sys.path.insert(0, str(Path(__file__).parent))  # for when this is not run as a script
import tabular

AFFIX_BUCKETS = 2**15
CONLLU_ID = re.compile(r"\d+([-.]\d+)?")  # 3 is a word; 3-4 and 3.1 stand beside the words


class Softmax(nn.Module):
    """Each word's tag on its own."""

    def loss(self, scores, tags):
        # `values` holds every real token and nothing else, so the loss needs no mask.
        return nn.functional.cross_entropy(scores.values, tags.values)

    def decode(self, scores):
        return scores.values.argmax(1)


class CRF(nn.Module):
    """A linear-chain conditional random field. `transitions[i, j]` scores tag j after tag i."""

    def __init__(self, tags):
        super().__init__()
        self.transitions = nn.Parameter(torch.zeros(tags, tags))

    def paths(self, scores, combine, reverse=False):
        """For each word and tag, the scores of all ways to get there, put together by `combine`."""
        moves = self.transitions.T if reverse else self.transitions

        def step(arriving, score):
            return combine((arriving + score)[:, :, None] + moves, 1), arriving

        start = scores.values.new_zeros(len(scores), len(moves))
        return padless.scan(step, start, scores, reverse=reverse)[1]

    def loss(self, scores, tags):
        every_path = (self.paths(scores, torch.logsumexp) + scores)[:, -1].logsumexp(1)
        moves = self.transitions[tags.shift().values, tags.values][tags.positions().values > 0]
        right_path = scores.values.gather(1, tags.values[:, None]).sum() + moves.sum()
        return (every_path.sum() - right_path) / len(tags.values)

    def decode(self, scores):
        """Viterbi's path: at each word, the tag through which the best path goes."""
        before, after = (self.paths(scores, torch.amax, reverse) for reverse in (False, True))
        return (before + scores + after).values.argmax(1)


class Tagger(nn.Module):
    def __init__(self, words, tags, crf=False):
        super().__init__()
        self.words = padless.nn.Embedding(words, 64)
        self.affixes = padless.nn.EmbeddingBag(AFFIX_BUCKETS, 64, mode="sum")
        self.lstm = padless.nn.LSTM(128, 128, bidirectional=True)
        self.dropout = nn.Dropout(0.3)
        self.head = nn.Linear(256, tags)
        self.output = CRF(tags) if crf else Softmax()
        for table in (self.words, self.affixes):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, words, affixes):
        """`words` has an id at each step and `affixes` a bag of ids. All results are Ragged too."""
        x = torch.cat([self.words(words), self.affixes(affixes)], dim=-1)
        states, _ = self.lstm(self.dropout(x))
        return self.head(self.dropout(states))


def affix_ids(word):
    """What lets the model guess at a word that it has never seen: its ends and its shape."""
    lower = word.lower()
    shape = "".join(
        "A" if c.isupper() else "a" if c.isalpha() else "0" if c.isdigit() else c for c in word
    )
    features = [f"<{lower[:n]}" for n in (1, 2, 3)] + [f"{lower[-n:]}>" for n in (1, 2, 3, 4)]
    features.append(re.sub(r"(.)\1+", r"\1\1", shape))
    return [zlib.crc32(feature.encode()) % AFFIX_BUCKETS for feature in features]


def encode(sentences, word_ids, tag_ids):
    """A whole corpus as three Raggeds. An unknown word is 0, and an unknown tag is -1."""
    affixes = {word: affix_ids(word) for word in {word for s in sentences for word, _ in s}}
    return (
        Ragged.from_list([[word_ids.get(word.lower(), 0) for word, _ in s] for s in sentences]),
        Ragged.from_list([[affixes[word] for word, _ in s] for s in sentences]),
        Ragged.from_list([[tag_ids.get(tag, -1) for _, tag in s] for s in sentences]),
    )


def batches(corpus, order, size, device):
    """Indexing a Ragged picks whole sentences. They need no sorting or bucketing by length."""
    for rows in order.split(size):
        yield [part[rows].to(device) for part in corpus]


@torch.no_grad()
def accuracy(model, corpus, device):
    model.eval()
    right = 0
    for words, affixes, tags in batches(corpus, torch.arange(len(corpus[0])), 256, device):
        right += (model.output.decode(model(words, affixes)) == tags.values).sum().item()
    return right / len(corpus[0].values)


def fit(train, test, epochs, device, crf=False):
    counts = Counter(word.lower() for sentence in train for word, _ in sentence)
    # Words that occur once stay unknown, so that the model learns what to do with those.
    word_ids = {word: i for i, word in enumerate((w for w, n in counts.items() if n > 1), start=1)}
    tag_ids = {tag: i for i, tag in enumerate(sorted({tag for s in train for _, tag in s}))}
    print(f"{len(train):,} sentences to train on and {len(test):,} to test")
    print(f"{len(tag_ids):,} tags:", *list(tag_ids)[:20])
    train, test = encode(train, word_ids, tag_ids), encode(test, word_ids, tag_ids)

    model = Tagger(len(word_ids) + 1, len(tag_ids), crf).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, fused=True)
    for epoch in range(1, epochs + 1):
        model.train()
        start = time.perf_counter()
        for words, affixes, tags in batches(train, torch.randperm(len(train[0])), 32, device):
            loss = model.output.loss(model(words, affixes), tags)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        seconds = time.perf_counter() - start
        print(f"epoch {epoch}: test accuracy {accuracy(model, test, device):.2%} ({seconds:.1f} s)")


def read_lines(path):
    """Each line's number, text and fields. A quote is a word like any other."""
    lines = unicodedata.normalize("NFC", tabular.read_text(path)).split("\n")
    lines = [line.rstrip() for line in lines]
    width = Counter(line.count("\t") + 1 for line in lines).most_common(1)[0][0]
    fields = {}
    for numbers, table in tabular.records(path, lines, "\t", width, quotes=False):
        fields.update(
            zip(numbers.tolist(), zip(*table.to_pydict().values(), strict=True), strict=True)
        )
    return [(n, line, [field.strip() for field in fields[n]]) for n, line in enumerate(lines, 1)]


def read_sentences(path):
    """A list of sentences, each a list of (word, tag)."""
    sentences, width, conllu = [[]], None, False
    for number, line, fields in read_lines(path):
        if not line.strip():
            sentences.append([])
            continue
        # Comments come before a sentence. Elsewhere, or with a tag beside it, "#" is a word.
        if (
            line.startswith("#")
            and not sentences[-1]
            and (conllu or len(fields) == 1 or " = " in line)
        ):
            continue
        if width is None:  # the first word settles the format
            width = max(len(fields), 2)
            conllu = width == 10 and CONLLU_ID.fullmatch(fields[0])
        if len(fields) != width:
            raise ValueError(
                f"{path}, line {number}: expected {width} columns separated by tabs, "
                f"got {len(fields)} in {line!r:.80}."
            )
        if conllu and CONLLU_ID.fullmatch(fields[0]) and not fields[0].isdigit():
            continue
        word, tag = (fields[1], fields[3]) if conllu else fields[:2]
        if not word or tag in ("", "_"):
            raise ValueError(f"{path}, line {number}: no word or no tag in {line!r:.80}.")
        if re.fullmatch('".+"', tag):
            raise ValueError(f"{path}, line {number}: {tag} is quoted. Save it without quotes.")
        sentences[-1].append((word, tag))
    if not any(sentences):
        raise ValueError(f"{path}: no tagged words found.")
    return [sentence for sentence in sentences if sentence]


def hold_out(sentences):
    if len(sentences) < 2:
        raise ValueError("one sentence cannot be split in two. Are the blank lines missing?")
    random.shuffle(sentences)
    held = max(1, len(sentences) // 10)
    return sentences[held:], sentences[:held]


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train", help="the file to learn from")
    parser.add_argument("test", nargs="?", help="the file to score; by default, a tenth of train")
    parser.add_argument("--crf", action="store_true", help="score whole paths of tags, with a CRF")
    parser.add_argument("--epochs", type=int, default=3, help="%(default)s by default")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the batches")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", default=device, help="%(default)s by default")
    args = parser.parse_args(argv)
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {args.epochs}")
    random.seed(args.seed)
    torch.manual_seed(args.seed)
    try:
        train = read_sentences(args.train)
        train, test = (train, read_sentences(args.test)) if args.test else hold_out(train)
    except ValueError as error:
        parser.exit(1, f"error: {error}\n")
    fit(train, test, args.epochs, args.device, args.crf)


if __name__ == "__main__":
    main()
