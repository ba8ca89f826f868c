"""Tiny untrained models, by the names under which docs/trainers.md lists them."""

import torch
import transformers

IS_OLD = transformers.__version__.startswith("4.")

SIZES = dict(vocab_size=50, hidden_size=32, num_hidden_layers=2, num_attention_heads=2)
SIZES.update(bos_token_id=1, eos_token_id=2, pad_token_id=0)
PLAIN = dict(intermediate_size=32)
DECODER = dict(PLAIN, num_key_value_heads=2, head_dim=16)
ESM = dict(PLAIN, mask_token_id=3, position_embedding_type="rotary", token_dropout=False)
MAMBA = dict(mamba_n_heads=4, mamba_d_head=16, mamba_d_state=4, mamba_chunk_size=8)
MAMBA.update(PLAIN, num_key_value_heads=2)
HYBRID = ["mamba", "attention"]

MODELS = {
    "Llama": ("llama", DECODER),
    "Gemma": ("gemma", DECODER),
    "Gemma 3": ("gemma3_text", DECODER),
    "GPT-2": ("gpt2", {}),
    "GPT-NeoX": ("gpt_neox", PLAIN),
    "Mistral": ("mistral", DECODER),
    "Mixtral": ("mixtral", dict(DECODER, num_local_experts=4)),
    "OLMo 2": ("olmo2", DECODER),
    "Phi-3": ("phi3", DECODER),
    "Qwen2": ("qwen2", DECODER),
    "Qwen3": ("qwen3", DECODER),
    "BERT": ("bert", PLAIN),
    "ESM with rotary positions": ("esm", ESM),
    "RoBERTa": ("roberta", dict(PLAIN, pad_token_id=1)),
    "XLM-R that pads with 20": ("xlm-roberta", dict(PLAIN, pad_token_id=20)),
    "ESM-1": ("esm", dict(ESM, position_embedding_type="absolute", pad_token_id=1)),
    "ESM with token dropout": ("esm", dict(ESM, token_dropout=True)),
    "Bamba": ("bamba", dict(MAMBA, attn_layer_indices=[1])),
    "BLOOM": ("bloom", {}),
    "Falcon-H1": ("falcon_h1", dict(MAMBA, mamba_d_ssm=64, head_dim=16)),
    "Granite hybrids": (
        "granitemoehybrid",
        dict(MAMBA, layer_types=HYBRID, num_local_experts=2, shared_intermediate_size=32),
    ),
    "Jamba": (
        "jamba",
        dict(DECODER, attn_layer_period=2, attn_layer_offset=1, num_experts=2)
        | dict(mamba_d_state=4, use_mamba_kernels=False),
    ),
    "LFM2": ("lfm2", dict(DECODER, layer_types=["conv", "full_attention"])),
    "Mamba2": ("mamba2", dict(num_heads=4, head_dim=16, n_groups=1, state_size=4, chunk_size=8)),
    "ModernBERT": ("modernbert", dict(PLAIN, cls_token_id=1, sep_token_id=2)),
    "MPT": ("mpt", {}),
    "Nemotron-H": (
        "nemotron_h",
        dict(DECODER, layers_block_type=HYBRID, mamba_num_heads=4, mamba_head_dim=16)
        | dict(n_groups=1, ssm_state_size=4, chunk_size=8),
    ),
}

KEPT_APART = ["Llama", "Gemma", "Gemma 3", "GPT-2", "GPT-NeoX", "Mistral", "Mixtral", "OLMo 2"]
KEPT_APART += ["Phi-3", "Qwen2", "Qwen3"]
MIXED = ["Bamba", "Falcon-H1", "Granite hybrids", "Jamba", "LFM2", "Mamba2", "MPT"]
MIXED += ["ESM with token dropout"]
SHIFTED = {}  # Each with its first position.
# transformers 4 has no Nemotron-H, its ModernBERT compiles itself, and its BERT, RoBERTa and BLOOM
# refuse the fields.
if IS_OLD:
    MIXED += ["ESM with rotary positions"]
else:
    KEPT_APART += ["BERT", "ESM with rotary positions"]
    MIXED += ["BLOOM", "ModernBERT", "Nemotron-H"]
    SHIFTED |= {"RoBERTa": 2, "XLM-R that pads with 20": 21, "ESM-1": 2}


def tiny_model(name, attention=None, **options):
    kind, sizes = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | sizes | options)
    is_masked = kind == "esm" or "bert" in kind
    auto = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
    return auto.from_config(config, attn_implementation=attention)
