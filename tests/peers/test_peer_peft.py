import peft
import pytest

from support import trl_runs as runs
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


@pytest.mark.parametrize(
    ("kind", "make", "options"),
    [
        ("packed dpo", peft.LoraConfig, dict(init_lora_weights=False)),
        ("dpo", peft.PromptTuningConfig, dict(num_virtual_tokens=2)),
    ],
)
def test_dpo_has_the_losses_of_stock_trl(tmp_path, kind, make, options):
    runs.write_data(tmp_path)
    first, second = (make(task_type="CAUSAL_LM", **options) for _ in "12")
    ours = runs.trainer_of(tmp_path, kind, runs.loader_in(tmp_path, kind), peft_config=first)
    stock = runs.stock_trainer(tmp_path, kind, peft_config=second)
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-4)
