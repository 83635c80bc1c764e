"""The keys of generation_config.json that are not applied: the harmless, and the refused.

Together with those that `defaults.py` applies, they are all the fields of transformers'
GenerationConfig but `max_length`. vLLM does not read that, and files have it only to lift
transformers' default of 20 tokens, so the request or the context ends an answer.
"""

from typing import Any

HARMLESS = frozenset(
    {
        # Records, padding, and what only an encoder-decoder reads.
        "_commit_hash",
        "_from_model_config",
        "transformers_version",
        "bos_token_id",
        "pad_token_id",
        "decoder_start_token_id",
        # How transformers computes.
        "use_cache",
        "cache_implementation",
        "cache_config",
        "max_cache_len",
        "compile_config",
        "disable_compile",
        "continuous_batching_config",
        "low_memory",
        "prefill_chunk_size",
        "renormalize_logits",
        "remove_invalid_values",  # Logits that are not finite fail the request.
        # What it returns beside the tokens.
        "output_attentions",
        "output_hidden_states",
        "output_scores",
        "output_logits",
        "return_dict_in_generate",
        "return_legacy_cache",
        # How it drafts. Drafts change no answer here.
        "use_mtp",
        "speculation_type",
        "is_assistant",
        "num_assistant_tokens",
        "num_assistant_tokens_schedule",
        "assistant_confidence_threshold",
        "assistant_early_exit",
        "assistant_ensemble_weight",
        "assistant_lookbehind",
        "target_lookbehind",
        "prompt_lookup_num_tokens",
        "max_matching_ngram_size",
        # These act only if `num_beams` is above 1.
        "early_stopping",
        "length_penalty",
        "num_beam_groups",
        "diversity_penalty",
    }
)

# Each is refused unless it is null or has the value here, with which it does nothing.
UNSUPPORTED: dict[str, Any] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "force_bos_token_to_be_generated": False,
    "forced_eos_token_id": None,
    "force_words_ids": None,
    "constraints": None,
    "token_healing": False,
    "watermarking_config": None,
    "max_time": None,
}

# Older versions of transformers saved these whether or not the author had chosen them.
UNCHOSEN_IN_CONFIG: dict[str, Any] = {"do_sample": False, "top_k": 50}
