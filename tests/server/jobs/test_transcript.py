from tokenmill.api.prepare import RequestOptions, Submission
from tokenmill.outputs import RequestOutput
from tokenmill.sampling_params import SamplingParams
from tokenmill.server.jobs.job import Job
from tokenmill.server.jobs.transcript import Transcript


def test_blocks_that_a_preempted_prompt_wrote_twice_count_once():
    prompt = [1] * 40
    job = Job(
        model=None,
        submissions=[Submission(prompt, SamplingParams(), RequestOptions())],
        writer=None,
    )
    output = RequestOutput("", None, prompt, None, [], False, None, 16, 48)
    transcript = Transcript(job, [prompt], max_model_len=64)
    assert list(transcript.absorb(0, output)) == []
    assert transcript.counts.cached_tokens + transcript.counts.cache_creation_tokens == 40
