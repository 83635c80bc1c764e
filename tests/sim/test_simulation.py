from collections import Counter

import pytest

from tests.sim.simulator import simulate
from tokenmill.engine import sequence as sequence_module
from tokenmill.engine.choice import Choice
from tokenmill.engine.engine import Engine
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import Sequence

RARE_THINGS = (
    "preemptions",
    "evictions",
    "forks",
    "prefix_cache_hits",
    "drafts accepted",
    "drafts rejected",
    "constrained",
    "dear masks",
    "ended by stop",
    "ended by length",
    "ended by error",
    "ended by abort",
)
RARE_ABORTS = (
    "abort while queued",
    "abort in prefill",
    "abort while decoding",
    "abort while preempted",
    "abort with a choice finished",
    "abort of namesakes",
    "abort beside a namesake",
)


def test_the_promises_hold_and_the_rare_things_happen():
    marks = sum(map(simulate, range(300)), Counter())
    assert [name for name in RARE_THINGS + RARE_ABORTS if marks[name] < 3] == []


def test_the_promises_hold_on_the_real_kernels(tiny_loaded):
    marks = sum((simulate(seed, tiny_loaded.runner) for seed in range(16)), Counter())
    assert [name for name in RARE_THINGS if not marks[name]] == []


def key_by_label(patch):
    add = Engine.add

    def faulty(self, request):
        self._keys = iter([int(request.prepared.label.removeprefix("label-"))])
        add(self, request)

    patch(Engine, "add", faulty)


def abort_the_namesakes_too(patch):
    abort = Engine.abort

    def faulty(self, request):
        for each in list(self.requests.values()):
            if each.prepared.label == request.prepared.label:
                abort(self, each)

    patch(Engine, "abort", faulty)


def skip_the_release_of_an_aborted_sibling(patch):
    release = Sequence.release

    def faulty(self):
        if self.choice.index and self.choice.finish_reason == "abort":
            self.blocks = []
        release(self)

    patch(Sequence, "release", faulty)


def keep_a_record_of_the_parent(patch):
    fork, parents = Scheduler.fork, []

    def faulty(self, parent):
        parents.extend(sibling.request for sibling in parent.siblings)
        return fork(self, parent)

    patch(Scheduler, "fork", faulty)


def share_a_partial_block(patch):
    patch(
        Sequence, "can_write_next", lambda self: self.num_blocks_lacking(self.num_computed + 1) < 1
    )


def name_a_block_without_its_history(patch):
    digest = sequence_module.block_digest
    patch(sequence_module, "block_digest", lambda previous, tokens: digest(b"", tokens))


def ignore_the_salt(patch):
    patch(sequence_module, "root_digest", lambda salt: b"")


def publish_drafted_tokens(patch):
    add_drafts = Scheduler._add_drafts

    def faulty(self, batch):
        add_drafts(self, batch)
        for sequence, chunk in zip(batch.sequences, batch.chunks, strict=True):
            self._publish(sequence, chunk.end)

    patch(Scheduler, "_add_drafts", faulty)


def trust_the_draft(patch):
    absorb = Engine._absorb_decoded

    def faulty(self, sequence, results, now):
        draft = sequence.tokens[sequence.num_computed + 1 :]
        trusted = [
            drawn._replace(token=token) for drawn, token in zip(results, draft, strict=False)
        ]
        absorb(self, sequence, [*trusted, results[-1]], now)

    patch(Engine, "_absorb_decoded", faulty)


def give_all_choices_one_seed(patch):
    start = Choice.__init__

    def faulty(self, request, index):
        start(self, request, 0)
        self.index = index

    patch(Choice, "__init__", faulty)


def restart_the_grammar_after_preemption(patch):
    release = Sequence.release

    def faulty(self):
        self.choice._matcher = None
        release(self)

    patch(Sequence, "release", faulty)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (key_by_label, "out of order|disagree|is sequence"),
        (abort_the_namesakes_too, "own answer"),
        (skip_the_release_of_an_aborted_sibling, "block's count"),
        (keep_a_record_of_the_parent, "leak"),
        (share_a_partial_block, "same answer"),
        (name_a_block_without_its_history, "same answer|foreign hit"),
        (ignore_the_salt, "foreign hit"),
        (publish_drafted_tokens, "same answer"),
        (trust_the_draft, "same answer"),
        (give_all_choices_one_seed, "same answer"),
        (restart_the_grammar_after_preemption, "same answer"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, symptom):
    plant(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=symptom) as caught:
        for seed in range(300):
            simulate(seed)
    assert f"--first {seed} " in caught.value.__notes__[0]
