"""Refuses the options of a quantization config that could change values in ways we do not know."""

import re
from collections.abc import Collection

from jaxlowp._checks import prefix_errors
from jaxlowp._types import Settings
from jaxlowp.checkpoint.documents import expect

# In any layout, these leave the meaning of the stored tensors as it is.
_WITHOUT_EFFECT = {
    "who wrote it": r"""
        quant_method | quant_library | producer | provider | meta(data)? | authors? | date
        | (created|quantized|generated)_(by|at|with) | _?(comments?|notes?) | description | license
        | (base|source|original)_model\w* | model_name(_or_path)? | model_file_base_name
        | version | (autoround|transformers|\w*compressor|modelopt|gptqmodel|library)_version
        | global_compression_ratio
    """,
    "which modules it applies to, as their tensors show too": r"""
        ignored?(_layers|_modules)? | (excluded?|skip|skipped)(_layers|_modules)? | targets
        | modules_to_(not_)?convert | modules_in_block_to_quantize | lm_head | lm_head_quantized
        | block_name_to_quantize | to_quant_block_names | quant_block_list | supported_types
        | module_name_preceding_first_block | packed_modules_mapping
    """,
    "how engines round activations and caches": r"""
        ((linear|moe)_)?activation_(scheme|scale_ub|quant_method) | (in|out)put_activations
        | act_(bits|data_type|dynamic|group_size|sym|per_tensor) | qscheme_act | with_input_scale
        | kv_cache_\w+ | static_(kv|attention)_(dtype|granularity)
    """,
    "how engines load and run it": r"""
        (torch_)?dtype | dequantize | run_compressed | use_optimized_inference | use_cuda_fp16
        | (use|disable)_exllama(v2)? | exllama_config | max_input_length
        | do_fuse | fuse_max_seq_len | modules_to_fuse
    """,
    "how the codes were chosen": r"""
        calib(ration)?(_\w+)? | dataset | tokenizer | pad_token_id | (model_)?seqlen | n_?samples
        | batch_size | train_bs | cache_block_outputs | seed | observer(_kwargs)?
        | damp_\w+ | true_sequential | static_groups | act_group_aware | hyb_act | mse
        | iters | lr | minmax_lr | amp | gradient_accumulate_steps | low_[cg]pu_mem_usage
        | enable_(minmax_tuning|norm_bias_tuning|quanted_input|alg_ext) | scale_dtype
    """,
}
_HARMLESS = re.compile("|".join(_WITHOUT_EFFECT.values()), re.VERBOSE)


def refuse_unknown(settings: Settings, known: Collection[str]) -> None:
    """Refuses options that are neither `known` to the layout, harmless, nor empty."""
    for name, value in settings.items():
        if name not in known and not _HARMLESS.fullmatch(name) and value not in (None, [], {}):
            raise ValueError(
                f"The quantization option {name:.80}={value!r:.80} is unknown, and could change "
                "the values. If it does not, remove it from a copy of the config."
            )


def refuse_unknown_overrides(settings: Settings, key: str, known: Collection[str]) -> bool:
    """Checks the per-module options in `settings[key]`, and returns whether there are any."""
    overrides = expect(settings.get(key) or {}, dict, key)
    for pattern, own in overrides.items():
        with prefix_errors(f"{key}[{pattern!r:.80}]"):
            if not isinstance(own, bool | None):  # which only leave modules out
                refuse_unknown(expect(own, dict, "The entry"), known)
    return bool(overrides)
