import peft
import pytest

from support.tiny_models import tiny_model
from tokenfeed import ConfigError
from tokenfeed.integrations.transformers import check_isolation


@pytest.mark.parametrize("targets", ["all-linear", ["embed_tokens", "q_proj"]], ids=str)
def test_check_isolation_sees_through_lora(targets):
    def adapted(name):
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, lora_dropout=0.5)
        return peft.get_peft_model(tiny_model(name).bfloat16(), config).train()

    check_isolation(adapted("Llama"))
    with pytest.raises(ConfigError, match="lfm2 model lets the other documents"):
        check_isolation(adapted("LFM2"))


def test_prompt_tuning_drops_the_positions_and_so_leaks():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    with pytest.raises(ConfigError, match="lets the other documents"):
        check_isolation(peft.get_peft_model(tiny_model("Llama"), config))
