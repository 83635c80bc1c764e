"""Bugs to plant in the engine, each with the complaint that the simulator must raise."""

import itertools
from types import SimpleNamespace

from tokenmill.engine import engine as engine_module
from tokenmill.engine import prefill
from tokenmill.engine.admission import Admission
from tokenmill.engine.batch import Batch
from tokenmill.engine.cache import lease, manager
from tokenmill.engine.cache.blocks import BlockPool
from tokenmill.engine.cache.full import FullAttention
from tokenmill.engine.cache.manager import CacheManager
from tokenmill.engine.cache.recurrent import Recurrent
from tokenmill.engine.cache.window import SlidingWindow
from tokenmill.engine.choice import Choice
from tokenmill.engine.drafts.head import HeadDrafter
from tokenmill.engine.drafts.model import ModelDrafter
from tokenmill.engine.encodings import Encodings
from tokenmill.engine.engine import Engine
from tokenmill.engine.failures import Failures
from tokenmill.engine.masker import Masker
from tokenmill.engine.prefill import PrefillPlanner
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.scout import Scout
from tokenmill.engine.texts import TextPlanner

BUGS, POOLING_BUGS, DISK_BUGS, SPAN_BUGS, TOWER_BUGS = {}, {}, {}, {}, {}
GRAMMAR_BUGS, HEAD_BUGS = {}, {}


def bug(owner, name, symptom, bugs=BUGS):
    """The decorated function replaces `owner.name`, and gets the original as its first argument."""

    def register(faulty):
        original = getattr(owner, name)
        bugs[faulty.__name__] = owner, name, lambda *args: faulty(original, *args), symptom

    return register


@bug(Engine, "add", "out of order|disagree|is sequence")
def key_by_label(add, self, *requests):
    self._keys = iter([int(each.prepared.label.removeprefix("label-")) for each in requests])
    add(self, *requests)


@bug(Engine, "abort", "own answer")
def abort_the_namesakes_too(abort, self, request):
    for each in list(self.requests.values()):
        if each.prepared.label == request.prepared.label:
            abort(self, each)


@bug(Admission, "stop", "block's count")
def skip_the_release_of_an_aborted_sibling(stop, self, sequence):
    if sequence.choice.index and sequence.choice.finish_reason == "abort":
        sequence.lease.tables, sequence.num_computed = [], 0
    stop(self, sequence)


@bug(Admission, "fork", "leak")
def keep_a_record_of_the_parent(fork, self, call, parent, batch):
    vars(self).setdefault("parents", []).append(parent)
    return fork(self, call, parent, batch)


@bug(FullAttention, "_is_shared", "same answer|prefix index")
def share_a_partial_block(is_shared, self, table, position):
    return False


@bug(lease, "block_digest", "same answer|foreign hit")
def name_a_block_without_its_history(digest, previous, tokens):
    return digest(b"", tokens)


@bug(manager, "root_digest", "foreign hit")
def ignore_the_salt(digest, salt, *others):
    return digest(*others)


@bug(manager, "root_digest", "same answer|foreign hit")
def ignore_the_adapter(digest, salt, adapter=None, *others):
    return digest(salt, *others)


@bug(Batch, "add", "same answer")
def run_a_preempted_choice_without_its_adapter(add, self, sequence, num_rows):
    chunk = add(self, sequence, num_rows)
    if sequence.choice.num_generated and not sequence.decoding:
        chunk.adapter = None
    return chunk


@bug(Engine, "abort", "adapter is still held")
def keep_the_adapter_of_an_aborted_request(abort, self, request):
    vars(self).setdefault("adapters", []).append(request.prepared.adapter)
    abort(self, request)


@bug(Scheduler, "_add_drafts", "writes to a published block")
def publish_drafted_tokens(add_drafts, self, batch):
    add_drafts(self, batch)
    for sequence, chunk in batch.chunks.items():
        self.cache.commit(sequence.lease, chunk.end)


@bug(Engine, "_absorb_decode", "same answer")
def trust_the_draft(absorb, self, sequence, results, now):
    draft = sequence.choice.tokens[sequence.num_computed + 1 :]
    trusted = [drawn._replace(token=token) for drawn, token in zip(results, draft, strict=False)]
    absorb(self, sequence, [*trusted, results[-1]], now)


@bug(Choice, "__init__", "same answer")
def give_all_choices_one_seed(start, self, request, index):
    start(self, request, 0)
    self.index = index


@bug(Admission, "stop", "same answer|against the mask")
def restart_the_grammar_after_preemption(stop, self, sequence):
    sequence.choice._matcher = None
    stop(self, sequence)


@bug(Masker, "confirm", "same answer|against the mask", GRAMMAR_BUGS)
def trust_the_masks_of_a_draft(confirm, self, choice, mask):
    confirm(self, choice, mask)
    return choice.mask is not None


@bug(Masker, "confirm", "same answer", GRAMMAR_BUGS)
def draft_past_a_mask_that_fails(confirm, self, choice, mask):
    return confirm(self, choice, mask) or (choice.mask is None and not choice.awaits_mask)


@bug(Scout, "_follow", "same answer|against the mask", GRAMMAR_BUGS)
def try_a_draft_on_the_choices_own_matcher(follow, self):
    self._ahead = self._ahead and self._choice.matcher
    return follow(self)


@bug(Admission, "victims_for", "free slot")
def wait_for_a_slot_for_every_choice(victims_for, self, call, hit, batch):
    num_wanted = min(1 + call.waiting[0].request.num_unstarted, self._queue.num_slots)
    if 0 < self._queue.num_free_slots < num_wanted:
        return None
    return victims_for(self, call, hit, batch)


@bug(PrefillPlanner, "_admit", "free slot")
def stop_at_a_prompt_that_does_not_fit(admit, self, call, sequence):
    self._num_tries = 1
    admit(self, call, sequence)


def spare(behind, is_spared):
    return list(itertools.filterfalse(is_spared, behind))


@bug(Admission, "_behind", "priority")
def never_preempt_for_priority(behind, self, call, batch):
    return spare(behind(self, call, batch), lambda each: each.call_id[0] > call.id[0])


@bug(Admission, "_behind", "wide call blocks")
def let_a_wide_call_keep_its_slots(behind, self, call, batch):
    return spare(behind(self, call, batch), lambda each: each.call_id < call.id)


@bug(Admission, "_behind", "keep an earlier one waiting")
def let_later_calls_keep_what_was_free(behind, self, call, batch):
    def is_later_and_narrow(each):
        return each.call_id[0] == call.id[0] and self._queue.calls[each.call_id].num_parts == 1

    return spare(behind(self, call, batch), is_later_and_narrow)


@bug(PrefillPlanner, "_overtakers_of", "short prompt waits")
def never_let_a_short_prompt_pass(overtakers_of, self, call, sequence, start):
    return []


@bug(PrefillPlanner, "__init__", "first call starves")
def always_let_short_prompts_pass(start, self, *args):
    start(self, *args[:-1], True)


@bug(Scheduler, "_pace_wide_calls", "stream got no row")
def pace_narrow_calls_too(pace, self, ready, seconds_spent, batch):
    return ready[: self._pacer.least_rows], 0


@bug(Engine, "_absorb_decode", "same answer|against the mask")
def take_an_overflow_for_a_token(absorb, self, sequence, results, now):
    absorb(self, sequence, [each._replace(token=abs(each.token)) for each in results], now)


@bug(CacheManager, "retract", "bad block")
def cache_the_blocks_of_a_chunk_that_never_ran(retract, self, held, start):
    pass


@bug(engine_module, "run_apart", "same answer")
def count_on_the_copies_of_a_failed_step(run_apart, runner, batch, failures):
    batch.copies.clear()
    return run_apart(runner, batch, failures)


@bug(engine_module, "run_apart", "another's fault")
def fail_everyone_in_the_step(run_apart, runner, batch, failures):
    for sequence in batch.chunks:
        failures.out_of_memory(sequence.request, MemoryError())
    return [], list(batch.chunks)


@bug(SlidingWindow, "end_chunk", "block is missing")
def free_a_block_that_the_window_still_sees(end_chunk, self, held, position, has_new_block):
    end_chunk(self, held, position + self._block_size - 1, has_new_block)


@bug(SlidingWindow, "end_chunk", "behind a window")
def never_slide_past_a_mark(end_chunk, self, held, position, has_new_block):
    end_chunk(self, held, min([position, *held.marks[1:]]), has_new_block)


@bug(SlidingWindow, "__init__", "same answer")
def give_a_window_the_digests_of_another_group(start, self, *args):
    start(self, *args)
    self._tag = bytes(2)


@bug(Recurrent, "_is_shared", "same answer")
def let_choices_write_one_state(is_shared, self, table):
    return False


@bug(Recurrent, "_is_published", "same answer|writes to a published block")
def write_over_a_snapshot(is_published, self, table):
    return False


@bug(Recurrent, "_roll_back", "same answer")
def keep_the_state_of_a_rejected_draft(roll_back, self, held, position):
    pass


@bug(Recurrent, "retract", "bad block")
def cache_a_snapshot_that_was_never_taken(retract, self, held, start):
    pass


@bug(engine_module, "run_apart", "same answer")
def repeat_a_step_on_an_overwritten_state(run_apart, runner, batch, failures):
    return run_apart(SimpleNamespace(run=runner.run, cache_groups=()), batch, failures)


@bug(Failures, "out_of_memory", "leak")
def keep_the_traceback(out_of_memory, self, request, cause):
    out_of_memory(self, request, cause)
    vars(self)["cause"] = cause


@bug(ModelDrafter, "forget", "follows an ended choice")
def keep_following_an_aborted_choice(forget, self, sequence):
    if sequence.choice.finish_reason != "abort":
        forget(self, sequence)


@bug(ModelDrafter, "_score", "draft model reads a wrong entry")
def keep_the_positions_of_a_wrong_guess(score, self, follower, batch_size):
    num_computed = follower.num_computed
    score(self, follower, batch_size)
    follower.num_computed = min(num_computed, len(follower.choice.tokens) - 1)


@bug(ModelDrafter, "_drop_fork", "draft model reads a wrong state")
def keep_the_state_of_the_guesses(drop_fork, self, follower):
    if follower.fork is not None:
        follower.lease, follower.fork = follower.fork, follower.lease
    drop_fork(self, follower)


@bug(ModelDrafter, "_step", "draft model reads a wrong state")
def keep_a_drafters_snapshot_that_was_never_taken(step, self, followers):
    self.cache.retract = lambda *_: None
    return step(self, followers)


@bug(HeadDrafter, "forget", "keeps an ended choice's state", HEAD_BUGS)
def keep_the_state_of_an_ended_choice(forget, self, sequence):
    self._followers.pop(sequence, None)


@bug(HeadDrafter, "_follow", "starts from a wrong state", HEAD_BUGS)
def start_from_the_state_of_a_rejected_draft(follow, self, sequence):
    if kept := self._kept.get(sequence):
        self._kept[sequence] = kept._replace(end=sequence.num_computed)
    return follow(self, sequence)


@bug(HeadDrafter, "propose", "head reads a wrong entry", HEAD_BUGS)
def guess_before_the_copies_are_made(propose, self, limits, batch):
    copies, batch.copies = batch.copies, []
    drafts = propose(self, limits, batch)
    batch.copies = copies + batch.copies
    return drafts


@bug(CacheManager, "_marks", "same answer")
def take_a_snapshot_in_the_middle_of_a_block(marks, self, held, hit):
    return sorted({*marks(self, held, hit), *held.preamble_ends})


@bug(TextPlanner, "plan", "liveness: a call had two turns", POOLING_BUGS)
def forget_whose_turn_it_is(plan, self, batch, budget):
    self._places.clear()
    self._tickets = itertools.count(1)
    plan(self, batch, budget)


@bug(Batch, "add", "same answer", POOLING_BUGS)
def drop_the_token_types(add, self, sequence, num_rows):
    chunk = add(self, sequence, num_rows)
    chunk.pair_start = None
    return chunk


@bug(CacheManager, "lookup", "outside its chunk", POOLING_BUGS)
def read_wanted_positions_from_the_cache(lookup, self, lease, limit):
    return lookup(self, lease, max(limit, len(lease._owner.tokens) - 1))


@bug(PrefillPlanner, "_peer_lengths", "same answer|block's count|make up the pool", DISK_BUGS)
def restore_while_looking(lengths, self, first, num_left):
    """It fills blocks that the planner has found for another request, and does not hold yet."""
    cache = self._cache
    busy = {block for pair in self._batch.copies for block in pair}
    for sequence in (call.waiting[0] for call in self._line if call.waiting and not busy):
        hit = cache.lookup(sequence.lease, sequence.num_readable)
        if cache.num_left(hit, hit.num_positions) >= 0:
            restores = cache.resume(sequence.lease, hit)
            try:
                cache.restore(sequence.lease, restores)
            except MemoryError:
                cache.give_up_restores(sequence.lease, restores)
            cache.release(sequence.lease)
    return lengths(self, first, num_left)


@bug(Engine, "_compute", "same answer", DISK_BUGS)
def restore_before_the_copies(compute, self, batch):
    self.scheduler.restore(batch)
    return compute(self, batch)


@bug(BlockPool, "watch", "gets another block", DISK_BUGS)
def write_a_block_that_was_reused(watch, self, block):
    return lambda: True


@bug(Engine, "clear", "gets another block", DISK_BUGS)
def let_the_writer_trust_the_old_tables(clear, self):
    vars(self).pop("scheduler", None)
    clear(self)


@bug(CacheManager, "give_up_restores", "bad block", DISK_BUGS)
def publish_a_block_that_was_lost(give_up, self, held, restores):
    give_up(self, held, [])


@bug(CacheManager, "give_up_restores", "progress", DISK_BUGS)
def read_a_damaged_file_for_ever(give_up, self, held, restores):
    give_up(self, held, restores)
    held.store_answers = {}


@bug(Scheduler, "_undo_from", "same answer", DISK_BUGS)
def run_the_prefills_behind_a_lost_block(undo_from, self, first, batch):
    self.undo([first], batch)


@bug(Scheduler, "give_up_restores", "bad block|same answer", DISK_BUGS)
def count_on_the_restores_of_a_failed_step(give_up, self, batch):
    pass


@bug(lease, "span_digest", "same answer", SPAN_BUGS)
def name_blocks_by_their_tokens_alone(span_digest, previous, start, content):
    return previous


@bug(lease, "touching", "same answer", SPAN_BUGS)
def leave_a_span_out_of_the_block_where_it_starts(touching, spans, start, end):
    return touching(spans, start, start + 1)


@bug(prefill, "uncut_end", "a span is cut", SPAN_BUGS)
def cut_a_span_that_sees_both_ways(uncut_end, spans, start, end):
    return end


@bug(Batch, "add", "same answer", SPAN_BUGS)
def forget_the_rotary_shift(add, self, sequence, num_rows):
    chunk = add(self, sequence, num_rows)
    chunk.rope_shift = 0
    return chunk


@bug(PrefillPlanner, "_take_encodings", "same answer", SPAN_BUGS)
def start_before_the_tower_has_ended(take, self, call, sequence, hit):
    is_ready = take(self, call, sequence, hit)
    return is_ready or all(it.work for it in sequence.request.encodings.values())


@bug(Encodings, "hold", "another salt", SPAN_BUGS)
def share_encodings_among_salts(hold, self, held, spans, salt, owner):
    hold(self, held, spans, None, owner)


@bug(Encodings, "has_room_for", "too many sounds", SPAN_BUGS)
def encode_every_sound_that_waits(has_room_for, self, encoding):
    return True


@bug(Encodings, "release", "holders are miscounted", SPAN_BUGS)
def keep_the_unfinished_encodings_of_an_abort(release, self, held):
    release(self, {span: encoding for span, encoding in held.items() if encoding.is_done})


@bug(Admission, "preempt", "read once", SPAN_BUGS)
def read_a_picture_again_after_preemption(preempt, self, sequence, batch):
    preempt(self, sequence, batch)
    for span, encoding in sequence.request.encodings.items():
        if encoding.num_holders == 1 and not sequence.request.num_running:
            encoding.source = span.source


@bug(TextPlanner, "_plan_encodings", "same answer", TOWER_BUGS)
def answer_before_the_tower_has_ended(plan, self, sequence, batch):
    plan(self, sequence, batch)
    if batch.encoding and batch.encoding[1][0].work:
        self._queue.start(sequence)
        self._places[sequence.call_id] = next(self._tickets)
        batch.encoding, batch.encoded = None, sequence


@bug(TextPlanner, "_plan_encodings", "a call had two turns", TOWER_BUGS)
def hear_a_whole_call_first(plan, self, sequence, batch):
    places = self._places.copy()
    plan(self, sequence, batch)
    self._places = places


@bug(Engine, "_encode", "a stream waits", SPAN_BUGS)
def encode_a_whole_picture_at_once(encode, self, request, encodings, started):
    encode(self, request, encodings, started + 100)
