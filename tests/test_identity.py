import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gputrim.common.identity import identify

SCRIPT = "#!/bin/bash\n#SBATCH --gres=gpu:1\npython train.py --model resnet --batch 32 {}\n"


def workload(extra="", *, user="alice", key=b"k", script=None, **more):
    return identify(key, user, script=script or SCRIPT.format(extra), **more)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("--seed 1", "--seed 2"),
        ("--seed=1", "--seed=22"),
        ("trainer.seed=1", "trainer.seed=2"),
        ("--random-state 1", "--random-state 7"),
        ("--output-dir runs/a", "--output-dir '/scratch/b'"),
        ("--save_path=a.pt", "--save_path=b.pt"),
        ("-o a.out", "-o logs/b"),
        ("> a.log 2>&1", "> b.log 2>&1"),
        ("| tee a.log", "| tee b.log"),
        ("--run-name first", "--run-name second"),
        ("# it's a try", "# another"),
        ("--lr 1", "\\\n   --lr   1\r\n\n"),
    ],
)
def test_the_same_workload(first, second):
    assert workload(first) == workload(second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("--batch 32", "--batch 64"),
        ("model=small", "model=large"),
        ("--output-dim 512", "--output-dim 4096"),
        ("--output 512", "--output 4096"),
        ("--num-seeds 1", "--num-seeds 8"),
        ("--seeds 1", "--seeds 8"),
        ("-o adam", "-o sgd"),
        ("--checkpoint a.pt", "--checkpoint b.pt"),
        ("--log --big", "--log --small"),
        ("--prompt 'a # b'", "--prompt 'a # c'"),
        ("< small.txt", "< large.txt"),
        ("--log\npython a", "--log\nrun a"),
    ],
)
def test_relatives(first, second):
    assert workload(first).key != workload(second).key
    assert workload(first).family == workload(second).family


def test_another_program_user_site_or_folder_is_another_workload():
    variants = [
        workload(),
        workload(script=SCRIPT.replace("train.py", "eval.py").format("")),
        workload(user="bob"),
        workload(key=b"other"),
    ]
    assert len({w.key for w in variants}) == len({w.family for w in variants}) == 4
    assert workload(context=["/a"]).key != workload(context=["/b"]).key


def test_arguments_and_variables_count_for_what_the_script_does_with_them():
    def key(*argv, extra='--seed "$1" --width ${2:-8} --depth $DEPTH', depth="1"):
        return workload(extra, argv=argv, environment={"DEPTH": depth}).key

    assert key("1", "64") == key("2", "64")
    assert (
        len({key("1", "64"), key("1", "128"), key("1", "64", depth="9"), key("1", "64", "x")}) == 4
    )
    assert key("--seed", "1", extra='"$@"') == key("--seed", "2", extra='"$@"')


def test_an_argument_used_as_a_seed_and_also_as_a_size_counts():
    extra = "--seed $1 --batch $1"
    assert workload(extra, argv=["8"]).key != workload(extra, argv=["64"]).key
    assert workload(extra + " $@", argv=["8"]).key != workload(extra + " $@", argv=["64"]).key


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text("ab=-$1@{}'\"\\#>\n ²\udcff"), st.lists(st.text(max_size=5), max_size=3))
def test_any_text_gives_a_hash_and_nothing_of_the_text(script, argv):
    found = identify(b"k", "alice", script=script, argv=argv)
    assert len(bytes.fromhex(found.key)) == len(bytes.fromhex(found.family)) == 10
