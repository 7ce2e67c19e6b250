"""Tensors without data behave, and take memory, as real ones do."""

import json
import subprocess
from itertools import accumulate

import pytest

from gputrim.common.errors import GputrimError
from gputrim.common.estimate.probe.protocol import Arithmetic, Role, Work
from support.dry_runs import trace_program, write_program

SMALL_LLAMA = """
    import transformers
    config = transformers.LlamaConfig(
        num_hidden_layers=2, hidden_size=128, intermediate_size=512, num_attention_heads=4,
        vocab_size=2000, use_cache=False, attn_implementation="eager")
    model_class = transformers.LlamaForCausalLM

    def train(device):
        model = model_class(config).to(device)
        model.gradient_checkpointing_enable()
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        tokens = torch.randint(99, (4, 128), device=device)
        for _ in range(3):
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
"""
ON_THE_CPU = """
    with torch.profiler.profile(profile_memory=True) as profile:
        train("cpu")
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    print([event.nbytes() for event in events if event.name() == "[memory]"])
"""


def test_every_large_allocation_and_release_is_that_of_a_real_run(tmp_path):
    command = write_program(tmp_path, SMALL_LLAMA + ON_THE_CPU)
    real = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=280).stdout)
    trace = trace_program(tmp_path, SMALL_LLAMA + "    train('cuda')")
    dry = [
        trace.sizes[event] if event > 0 else -trace.sizes[-event]
        for event in trace.events
        if trace.roles[abs(event)] is not Role.BLAS_WORKSPACE
    ]

    def large(changes):  # Past the weights, which the two runs make in different places.
        return [change for change in changes if abs(change) > 100_000][-1000:]

    assert large(dry) == large(real)
    assert max(accumulate(dry)) == pytest.approx(max(accumulate(real)), rel=0.002)


def test_the_program_sees_a_gpu(tmp_path):
    """The assertions run inside the dry run, where one that fails ends it with an error."""
    trace = trace_program(
        tmp_path,
        """
        import copy, threading, safetensors.torch
        F, allocated = nn.functional, torch.cuda.memory_allocated
        assert torch.cuda.is_available() and torch.accelerator.is_available()

        huge = nn.Linear(100_000, 100_000)  # 37 GiB, were it real
        assert huge.weight.is_cpu and allocated() == 0
        weight = huge.weight
        assert huge.to(0).weight is weight and weight.device == torch.device("cuda:0")
        assert allocated() == 4 * 100_001 * 100_000
        torch.save(huge.state_dict(), "huge.pt")
        safetensors.torch.save_file(huge.state_dict(), "huge.safetensors")
        huge.load_state_dict(safetensors.torch.load_file("huge.safetensors"))
        huge.cpu()
        assert allocated() == 0
        with torch.device("meta"):
            assert torch.ones(9).is_meta and allocated() == 0

        # Masks and indices keep their values; what comes of the weights is invented, and finite.
        ids = torch.tensor([[5, 6, 0], [7, 0, 0]], device="cuda")
        ids[0, 0] += 1
        assert (ids != 0).sum(1).tolist() == [2, 1] and ids.unique().tolist() == [0, 6, 7]
        embedded = nn.Embedding(9, 8).cuda()(ids)
        assert embedded[ids != 0].shape == (3, 8)
        loss = embedded.mean()
        assert loss.isfinite() and not embedded.isnan().any() and loss > 0
        assert loss.item() > float(f"{loss:.5f}") > torch.tensor([loss, loss])[0] > 0
        assert embedded.detach().cpu().numpy().shape == (2, 3, 8)
        assert ids.type(torch.cuda.FloatTensor).type() == "torch.cuda.FloatTensor"
        moved = []
        thread = threading.Thread(target=lambda: moved.append(torch.ones(2).cuda().is_cuda))
        thread.start(), thread.join()
        assert moved == [True]

        layer = copy.deepcopy(nn.Linear(512, 512, bias=False).cuda())
        x = torch.ones(1024, 512, device="cuda", dtype=torch.bfloat16, requires_grad=True)

        def kept_by(function):
            before = allocated()
            result = function()
            return allocated() - before - result.nbytes

        with torch.autocast("cuda", torch.bfloat16):
            assert layer(x).dtype is torch.bfloat16
            assert kept_by(lambda: layer(x)) == 0, "a weight is cast once"
            assert x.softmax(1).dtype is F.layer_norm(x, [512]).dtype is torch.float32
        assert kept_by(lambda: F.dropout(x)) == x.numel()
        q = x.view(1, 8, 1024, 64)
        scores = 8 * 1024 * 1024 * 2
        assert kept_by(lambda: F.scaled_dot_product_attention(q, q, q)) < scores / 100
        single = q.float()
        shared = single[:, :2]
        attend = lambda: F.scaled_dot_product_attention(single, shared, shared, enable_gqa=True)
        assert kept_by(attend) > scores, "no fused kernel has shared heads in float32"
        with torch.inference_mode():
            assert kept_by(lambda: layer(x.float())) == 0
        """,
    )
    assert (trace.failure, trace.invented_values) == (None, True)


def test_a_step_is_counted(tmp_path):
    trace = trace_program(
        tmp_path,
        """
        torch.set_float32_matmul_precision("high")
        model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Flatten(), nn.Linear(8 * 36, 100)).cuda()
        optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler()
        for _ in range(5):
            scaler.scale(model(torch.ones(7, 4, 8, 8).cuda()).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        """,
    )

    def operations(*wanted):
        return sum(kernel[2] * count for kernel, count in trace.step if kernel[:2] == wanted)

    assert (trace.steps, trace.batch_size) == (5, 7)
    assert operations(Work.MATMUL, Arithmetic.TF32) == 3 * 2 * 7 * 288 * 100
    assert operations(Work.CONVOLUTION, Arithmetic.TF32) == 2 * 2 * 7 * 288 * 36


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("torch.compile(model)(x)", "torch.compile"),
        ("x[model(x).argmax(1) == 0]", "expert routing"),
        ("model.to('cuda:1')", "several GPUs"),
        ("torch.library.custom_op('my::op', twice, mutates_args=())(x)", "custom kernel my::op"),
        (
            "import transformers as t; t.GPT2LMHeadModel(t.GPT2Config()).cuda().generate(x.long())",
            r"generate\(\)",
        ),
    ],
)
def test_what_cannot_be_followed_is_refused_whatever_the_program_catches(tmp_path, line, reason):
    source = f"""
        def twice(x: torch.Tensor) -> torch.Tensor:
            return 2 * x
        model, x = nn.Linear(4, 4).cuda(), torch.ones(2, 4).cuda()
        try:
            {line}
        except BaseException:
            pass
        """
    with pytest.raises(GputrimError, match=f"^cannot estimate, because .*{reason}"):
        trace_program(tmp_path, source)
