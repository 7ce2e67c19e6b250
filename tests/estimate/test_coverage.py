"""A bound is given only when the dry run covered the program's largest moments."""

import pytest

from gputrim.common.errors import GputrimError
from gputrim.common.estimate.dry_run import trace_command
from gputrim.common.estimate.memory import MemoryModel
from gputrim.common.estimate.probe.protocol import Gap
from support.dry_runs import MIB, PATIENT, trace_program, write_program

# An output of n rows takes n MiB.
MODEL = """
        model = nn.Sequential(*[nn.ReLU()] * 200, nn.Linear(1, 2**18)).cuda()
        optimizer = torch.optim.SGD(model.parameters())
"""


def test_the_longest_batch_and_the_evaluation_are_found_in_a_long_run(tmp_path):
    source = """
        rows = [torch.ones(700 if at == 2500 else 8, 1) for at in range(3000)]
        training = DataLoader(rows, batch_size=None, num_workers=2)
        validation = DataLoader(torch.ones(900_000, 1), batch_size=300)
        for epoch in range(1000):
            for x in training:
                step(model.train(), optimizer, x.cuda())
            with torch.no_grad():
                for x in validation:
                    model.eval()(x.cuda())
        """
    trace = trace_program(tmp_path, MODEL + source)
    assert {700 * MIB, 300 * MIB} <= set(trace.sizes)
    assert (trace.gaps, trace.shapes_vary, trace.ended) == ([], True, False)
    assert trace.steps < 200


def test_an_evaluation_that_keeps_its_outputs_is_followed_to_its_end(tmp_path):
    source = """
        with torch.no_grad():
            kept = [model(x.cuda()) for x in DataLoader(torch.ones(1000, 1), batch_size=10)]
        """
    trace = trace_program(tmp_path, MODEL + source)
    assert trace.gaps == []
    assert MemoryModel(trace).allocated_mib > 1000


def test_a_loop_that_was_left_early_has_no_bound_even_if_said_to_be_steady_while_it_leaks(tmp_path):
    endless = """
        leaked = []
        while True:
            step(model, optimizer, torch.ones(8, 1).cuda())
        """
    assert trace_program(tmp_path, MODEL + endless).gaps == [Gap.EVALUATION, Gap.LONGEST_BATCH]
    leaking = "    leaked.append(torch.empty(2**15 if leaked else 2**32, device='cuda'))"
    trace = trace_program(tmp_path, MODEL + endless + leaking, assume_steady=True)
    assert trace.gaps == [Gap.GROWTH]


def test_an_evaluation_that_a_shortened_run_never_reaches_is_a_gap(tmp_path):
    source = """
        validation = DataLoader(torch.ones(5000, 1), batch_size=5000)
        for number, x in enumerate(DataLoader(torch.ones(8000, 1), batch_size=8), 1):
            step(model, optimizer, x.cuda())
            if number % 900 == 0:
                model.eval()(next(iter(validation)).cuda())
        """
    trace = trace_program(tmp_path, MODEL + source)
    assert trace.ended
    assert trace.gaps == [Gap.EVALUATION, Gap.UNREAD_LOADER]


def test_a_late_failure_is_a_gap_even_when_a_shell_hides_it(tmp_path):
    source = """
        for _ in range(3):
            step(model, optimizer, torch.ones(8, 1).cuda())
        open("missing.csv")
        """
    command = " ".join(write_program(tmp_path, MODEL + source))
    trace = trace_command(["sh", "-c", f"{command} | cat"], PATIENT)
    assert trace.gaps == [Gap.FAILURE]
    assert "missing.csv" in trace.failure


def test_an_early_failure_shows_the_programs_output_as_text():
    with pytest.raises(GputrimError, match=r"(?s)^cannot estimate.*no \\x1b\[2Jdata"):
        trace_command(["sh", "-c", r"printf 'no \033[2Jdata'; exit 3"], PATIENT)


def test_trainer_is_led_through_its_evaluation_and_its_checkpoints_vanish(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trace = trace_program(
        tmp_path,
        """
        import peft, transformers as t
        config = t.LlamaConfig(
            num_hidden_layers=2, hidden_size=64, intermediate_size=128, vocab_size=1024,
            num_attention_heads=2)
        t.LlamaForCausalLM(config).save_pretrained("base")
        model = t.AutoModelForCausalLM.from_pretrained("base", device_map="auto")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
        data = [{"input_ids": [1] * 32, "labels": [1] * 32}]
        settings = t.TrainingArguments(
            "out", bf16=True, eval_strategy="steps", eval_steps=500, gradient_accumulation_steps=2,
            per_device_eval_batch_size=100, gradient_checkpointing=True, save_strategy="epoch")
        t.Trainer(model, settings, train_dataset=data * 9000, eval_dataset=data * 200).train()
        """,
    )
    assert (trace.gaps, trace.batch_size) == ([], 8)
    assert 100 * 32 * 1024 * 4 in trace.sizes, "the evaluation's logits"
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def test_a_program_may_load_its_best_checkpoint_and_have_enums_in_its_batches(tmp_path):
    source = """
        import enum
        Label = enum.Enum("Label", "CAT DOG")
        for [(x, _)] in DataLoader([(torch.ones(8, 1), Label.CAT)] * 3, collate_fn=list):
            step(model, optimizer, x.cuda())
        print(torch.cuda.initial_seed(), torch.cuda.utilization())
        torch.save(model.state_dict(), __file__ + ".pt")
        for place, on_gpu in ((None, True), ("cpu", False)):
            best = torch.load(f=__file__ + ".pt", map_location=place)
            assert [weight.is_cuda for weight in best.values()] == [on_gpu] * 2
            model.load_state_dict(best)
        """
    trace = trace_program(tmp_path, MODEL + source)
    assert (trace.failure, trace.gaps, trace.ended) == (None, [], True)


def test_endless_training_by_hand_on_the_cpu_is_refused_at_once(tmp_path):
    source = """
        weight = torch.ones(3, requires_grad=True)
        while True:
            weight.sum().backward()
        """
    with pytest.raises(GputrimError, match="without using the GPU"):
        trace_program(tmp_path, source)
