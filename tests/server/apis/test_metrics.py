from tests.server.replies import GREEDY, answer, answers

GAUGES = "num_requests_running num_requests_waiting kv_cache_usage_perc gpu_cache_usage_perc"
COUNTERS = """prompt_tokens generation_tokens request_success prefix_cache_queries prefix_cache_hits
    prompt_tokens_cached num_preemptions spec_decode_num_drafts spec_decode_num_draft_tokens
    spec_decode_num_accepted_tokens corrupted_requests"""
HISTOGRAMS = """time_to_first_token_seconds inter_token_latency_seconds
    request_time_per_output_token_seconds e2e_request_latency_seconds request_queue_time_seconds
    request_prefill_time_seconds request_decode_time_seconds request_inference_time_seconds
    request_prompt_tokens request_generation_tokens request_max_num_generation_tokens
    request_params_n request_params_max_tokens iteration_tokens_total
    time_per_output_token_seconds"""
LEDGER = ("tokenmill:live_requests", "tokenmill:live_sequences", "tokenmill:held_kv_blocks")


def test_every_series_exists_at_zero_from_the_start(start_server):
    name = 'a "quoted"\nname\\ 猫'
    server = start_server(served_model_name=name)
    names = {
        *(f"vllm:{name}" for name in GAUGES.split()),
        *(f"vllm:{name}_total" for name in COUNTERS.split()),
        *(f"vllm:{name}_{part}" for name in HISTOGRAMS.split() for part in ("count", "bucket")),
        *LEDGER,
        "vllm:num_requests_waiting_by_reason",
        "tokenmill:step_gap_seconds_sum",
        "tokenmill:native_step_seconds_total",
    }
    samples = server.samples()
    wanted = [sample for sample in samples if sample.name in names]
    assert {sample.name for sample in wanted} == names
    assert {(s.value, s.labels["model_name"], s.labels["engine"]) for s in wanted} == {
        (0, name, "0")
    }

    (cache,) = [sample for sample in samples if sample.name == "vllm:cache_config_info"]
    assert (cache.value, cache.labels["block_size"]) == (1, "16")
    assert cache.labels["num_gpu_blocks"] == str(server.llm.info.num_blocks)
    bounds = [s.labels["le"] for s in samples if s.name == "vllm:request_prompt_tokens_bucket"]
    assert bounds[:4] + bounds[-2:] == ["1.0", "2.0", "5.0", "10.0", "2000.0", "+Inf"]


def test_gauges_follow_the_ledger_up_and_back_to_zero(server):
    server.runner.hold()
    calls = [server.complete("Hi", n=2, max_tokens=999, stream=True) for _ in range(8)]
    server.wait_for_requests(8)
    server.runner.advance(2)
    busy = server.metrics()
    assert tuple(busy[name] for name in LEDGER) == server.llm.ledger()
    assert busy["vllm:num_requests_running"] == busy["tokenmill:live_sequences"] == 16
    assert 0 < busy["vllm:kv_cache_usage_perc"] == busy["vllm:gpu_cache_usage_perc"] < 1
    assert server.get("/load").json() == {"server_load": 8}

    for call in calls:
        call.close()
    server.wait_for_handlers(0)
    server.runner.allow(1)
    server.wait_until_empty()
    idle = server.metrics()
    assert not any(idle[name] for name in (*LEDGER, *(f"vllm:{g}" for g in GAUGES.split())))
    totals = [name for name in busy if name.endswith(("_total", "_count", "_sum"))]
    assert all(idle[name] >= busy[name] for name in totals)


def test_each_ending_counts_once_and_only_with_the_times_that_it_had(start_server):
    server = start_server(max_num_seqs=1, speculation=False)
    for _ in range(3):
        answer(server.complete(list(range(100, 140)), max_tokens=4, **GREEDY))
    server.runner.hold()
    running = server.complete([7], max_tokens=100, **GREEDY)
    server.runner.advance(2)
    queued = server.complete([8])
    server.wait_for_requests(2)
    by_reason = [s for s in server.samples() if s.name == "vllm:num_requests_waiting_by_reason"]
    assert {s.labels["reason"]: s.value for s in by_reason} == {"capacity": 1, "deferred": 0}
    for count, call in ((1, queued), (0, running)):
        call.close()
        server.wait_for_handlers(count)
    server.runner.release()
    server.wait_until_empty()

    metrics = server.metrics()
    expected = {
        "request_success_total:length": 3,
        "request_success_total:abort": 2,
        "request_success_total:stop": 0,
        "prompt_tokens_total": 3 * 40 + 1,
        "prefix_cache_hits_total": 2 * 32,
        "generation_tokens_total": 3 * 4 + 3,
        "request_generation_tokens_sum": 3 * 4 + 3,
        "request_generation_tokens_count": 5,
        "e2e_request_latency_seconds_count": 5,
        "request_queue_time_seconds_count": 4,
        "request_prefill_time_seconds_count": 4,
        "time_to_first_token_seconds_count": 4,
        "inter_token_latency_seconds_count": 3 * 3 + 2,
        "time_per_output_token_seconds_count": 3 * 3 + 2,
        "iteration_tokens_total_sum": (3 * 40 + 1 - 2 * 32) + (3 * 4 + 3),
    }
    assert {name: metrics[f"vllm:{name}"] for name in expected} == expected
    assert metrics["tokenmill:step_gap_seconds_sum"] > 0


def test_each_of_n_choices_counts_as_a_request(server):
    before = server.metrics()
    answers(server.complete("Hi", n=3, max_tokens=2, ignore_eos=True))
    after = server.metrics()
    names = ("request_success_total:length", "request_params_n_count", "request_params_n_sum")
    assert [after[f"vllm:{name}"] - before[f"vllm:{name}"] for name in names] == [3, 1, 3]
