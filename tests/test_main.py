import matplotlib.pyplot as plt
import pytest

from jaxframes.__main__ import main

plt.switch_backend("agg")


@pytest.mark.third_party
@pytest.mark.slow
def test_the_main_job(capsys, tmp_path):
    main(["--num-envs", "8", "--steps", "50", "--stack", "3", "--picture", str(tmp_path / "a.png")])
    printed = capsys.readouterr().out
    for line in (
        "8 x float32[3, 3]",
        "episodes     8 (0 terminated",
        "length  200.0",
        "per second",
    ):
        assert line in printed
    assert plt.imread(tmp_path / "a.png").std() > 0.1
    with pytest.raises(SystemExit):
        main(["--env", "CartPole-v1", "--interpolation", "linear"])
    assert "discrete" in capsys.readouterr().err


@pytest.mark.third_party
@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--num-envs", "1000000000"),
        ("--steps", "2000000000"),
        ("--seed", str(2**64 + 1)),
        ("--picture", "run.foo"),
        ("--picture", "."),
        ("--stack", "many"),
    ],
)
def test_a_bad_flag_gets_one_line(flag, value, capsys):
    with pytest.raises(SystemExit):
        main([flag, value])
    printed = capsys.readouterr()
    assert flag in printed.err and printed.err.count("\n") == 1 and printed.out == ""
