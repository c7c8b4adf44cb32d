"""What we know of particular models and their readers, as data. Patterns are searched in names."""

EMBEDDINGS = (
    r"embed|_emb\.|(^|\.)(wte|wpe|shared|transformer\.w|relative_attention_bias|codebook)\."
)
# Why `jaxlowp quantize` keeps a matrix. They are small or sensitive, tied, or no linear layer.
KEPT = {
    "an embedding": EMBEDDINGS,
    "a norm": r"norm[^.]*\.(scale\.|shift\.)?weight$",
    "the output head": (
        r"(^|[._])lm_head\.(decoder\.)?weight$"
        r"|(^|\.)(output|predictions\.decoder|vocab_projector|output_projection)\.weight$"
        r"|^(proj_out|decoder|classifier|score)\.weight$"
    ),
    "a router": r"(^|\.)(router(\.\w+)?|gate(\.wg)?|shared_expert_gate|mlp\.gating)\.weight$",
    "shared between layers": r"\.shared_transf(ormer)?\.",
}
# These are kept beside a language model, as engines expect.
TOWERS = (
    r"(^|\.)(visual\w*|vision\w*|audio_(tower|model|encoder)|image_encoder|sam_model|codec_model"
    r"|multi_modal_projector|mm_projector|connector|mlp1|projector|mlp_AR|patch_merge_mlp|resampler_model)\."
)
TIED = r"(^|\.)(embed_tokens|word_embeddings|embed_in|wte|shared)$"
TABLES = r"(^|\.)(embed_tokens|lm_head)\.weight$"  # those that `--embedding` is for
MASKS = r"mask[^.]*$"
LAYER = r"(^|\.)\d+\."
EXPERTS = r"(^|\.)experts\.\d+\."
# vLLM looks an expert's matrices up under these names, whatever the file calls them.
EXPERT_NAMES = {
    "gate_proj": ("w1", "linear", "up_proj"),
    "up_proj": ("w3", "linear_v"),
    "down_proj": ("w2", "linear_1"),
}

# Readers add, drop and swap these at the start of a name, and the model's type too.
WRAPPERS = (
    *("model", "language_model", "text_model", "llm", "transformer", "backbone"),
    *("bert", "roberta", "deberta", "vit"),
)

VISION_WRAPPER = "vision_model"  # it also tells a tower from the text, so it is only ever dropped

# By `model_type`. Their matrices are (in, out), in layers that compressed-tensors does not know.
_CONV1D = "gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp"
NOT_LINEAR = dict.fromkeys(_CONV1D, "Conv1D") | {"ibert": "QuantLinear"}
# transformers 5.27 gives their layers other names than their files have.
_RENAMED = """
    altclip audio-spectrogram-transformer axk2 bailing_hybrid beit cohere_asr cohere_asr_v2
    cosmos3_edge cosmos3_omni d_fine deepseek_v4 deit depth_pro dinov2 dinov2_with_registers
    dory ergo exaone glm5_next glm5_next_text granite_speech5_ctc grounding-dino hy_v3 hy_v4
    hy_v4_vl hy_v4_vl_text ijepa inkling2 inkling2_loop inkling2_loop_text inkling2_text
    inkling_mm_model kimi_linear laguna lfm3 lfm3_vl lfm3_vl_vision liquid_codec
    llava_onevision1_5_vision lw_detr mask2former maskformer mimi minicpm5_moe
    mistral_large4_text mm-grounding-dino oneformer pi0 pi05 pixio pp_doclayout_v2
    pp_doclayout_v3 pp_doclayout_v4 qianfan_ocr rf_detr rt_detr rt_detr_v2 sam3_tracker
    sam3_tracker_video sam3_video segformer step3p7 swin t5gemma2 timesfm2_5 tipsv2_text_model
    ultrabert ultravbert vision-encoder-decoder vit vit_mae vit_msn vivit
"""
# It splits or joins some of their matrices while it loads them, and leaves the scales behind.
_REGROUPED = """
    gradium_phonon_tts gte hrm_text jina_embeddings_v3 kimi_k25 lara_mini mistral_large4 molmo2
    molmo2_text molmo3 molmo3_text nemo_speechlm nomic_bert param2moe radio sapiens2 sarvam_moe
    tipsv2 tipsv2_vision_model
"""
# It looks for their layers' `weight` even when it loads them, and packed formats have none.
_NEEDS_WEIGHTS = """
    altclip blt bridgetower chinese_clip chinese_clip_vision_model clap clipseg cvt d_fine
    deimv2 depth_pro dinov2 dinov2_with_registers dinov3_vit falcon falcon_mamba
    fastspeech2_conformer fastspeech2_conformer_with_hifigan gpt_bigcode grounding-dino groupvit
    hiera ijepa kosmos-2 longcat_flash longt5 lw_detr mamba mamba2 mask2former mgp-str mlcd
    mlcd_vision_model mm-grounding-dino modernbert modernbert-decoder modernvbert mt5 nanochat
    neomme oneformer owlv2 owlvit pe_audio pix2struct pop2piano pp_doclayout_v2 pp_doclayout_v3
    pp_doclayout_v4 pvt pvt_v2 radio recurrent_gemma rf_detr rt_detr rt_detr_v2 rwkv sapiens2
    seggpt siglip siglip2 siglip2_vision_model siglip_vision_model swiftformer swin2sr
    switch_transformers t5 timesformer tipsv2 tipsv2_vision_model udop ultravbert umt5
    videoprism videoprism_vision_model vitdet vjepa2 xclip xlstm
"""
RENAMED, REGROUPED, NEEDS_WEIGHTS = (
    frozenset(names.split()) for names in (_RENAMED, _REGROUPED, _NEEDS_WEIGHTS)
)
# What it does with experts, by the layout's format or strategy.
FAILING_EXPERTS = {
    "nvfp4-pack-quantized": "drops the tensor scale of NVFP4 experts, and gives wrong results",
    "mxfp8-quantized": "cannot load MXFP8 experts",
    "block": "cannot load experts with scales for tiles",
    "zero points": "cannot load experts with zero points",
}
