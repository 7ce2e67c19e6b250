import pytest

from gputrim.slurm_integration.submit.script import Directives, find_hazards, read_directives


@pytest.mark.parametrize(
    "line",
    [
        "#GPUTRIM gpu-memory=12G",
        "  #gputrim --gpu-memory 12 GiB  # measured by hand\r",
        "# GPUTRIM: gpu_memory = 12288M",
        "python train.py #GPUTRIM gpu-memory=12g",
    ],
)
def test_a_need_can_be_stated_as_people_type_it(line):
    assert read_directives(f"#!/bin/sh\n{line}\ntrue") == Directives(gpu_memory_mib=12288)


@pytest.mark.parametrize("text", ["gpu-memory=12", "gpu-memory=0G", "gpu-memory", "off=no", "of"])
def test_what_cannot_be_read_opts_out_and_says_why(text):
    directives = read_directives(f"#GPUTRIM gpu-memory=1G\n#GPUTRIM {text}")

    assert directives.off
    assert directives.problem


@pytest.mark.parametrize("text", ["# gputrim shares this", "##GPUTRIM off", "echo '#GPUTRIM off'"])
def test_a_mention_is_no_directive(text):
    assert read_directives(text) == Directives()


@pytest.mark.parametrize(
    "script",
    [
        "srun --gres=gpu:1 python train.py",
        "srun -n 1 --exact \\\n  --gpus-per-task 1 ./train &",
        "srun -G1 ./train",
        'ARGS="--gpus=1"\nsrun $ARGS ./train',
        "export SLURM_GPUS=1\nsrun ./train",
        "torchrun --nproc_per_node=$SLURM_GPUS_PER_NODE train.py",
        "python -m vllm.entrypoints.openai.api_server",
        "conda activate jax-env",
        "module load TensorFlow/2.15",
        "python train.py --auto_find_batch_size",
    ],
)
def test_these_would_break_or_fill_the_card(script):
    assert find_hazards(script).to_any_trim


@pytest.mark.parametrize(
    "script",
    [
        "#SBATCH --gres=gpu:1\nsrun python train.py",
        "srun -n 1 python train.py --gpus 1",
        "# srun --gpus=1 and vllm were slower\n./ajax_crawler",
        "echo $SLURM_GPUS_ON_NODE $SLURM_JOB_GPUS",
        "export XLA_PYTHON_CLIENT_PREALLOCATE=false\npython jax_train.py",
        'TF_FORCE_GPU_ALLOW_GROWTH="true" python -m tensorflow_job',
    ],
)
def test_these_take_a_trim(script):
    assert find_hazards(script).to_any_trim is None


def test_a_script_that_picks_cards_by_number_keeps_them_all():
    assert find_hazards("python train.py", "--device cuda:3").to_fewer_gpus
