"""Helpers for the tests of a cluster's checkpoints."""

import json

from rank_programs import contents
from torch.testing import assert_close

from padless.distributed import _manifest


def assert_same_tables(cluster, expected):
    assert_close(contents(cluster), expected, rtol=0, atol=0)


def rewrite(sample, edit):
    """Change the manifest, and make its checksum right again."""
    manifest = json.loads((sample / "manifest.json").read_text())
    edit(manifest)
    manifest["sha256"] = _manifest.checksum(manifest)
    (sample / "manifest.json").write_text(json.dumps(manifest))


def after_first_call(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def call(*args):
        monkeypatch.undo()
        result = original(*args)
        action()
        return result

    monkeypatch.setattr(owner, name, call)
