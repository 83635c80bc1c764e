from tokenmill.outputs import RequestOutput
from tokenmill.sampling_params import SamplingParams
from tokenmill.server.jobs.job import Outcome, TokenCounts
from tokenmill.server.jobs.transcript import Transcript


def test_blocks_that_a_preempted_prompt_wrote_twice_count_once():
    output, counts = RequestOutput("", None, [1] * 40, None, [], False, None, 16, 48), TokenCounts()
    transcript = Transcript(SamplingParams(), (), 64, Outcome(counts))
    assert list(transcript.absorb(0, output)) == []
    assert counts.cached_tokens + counts.cache_creation_tokens == 40
