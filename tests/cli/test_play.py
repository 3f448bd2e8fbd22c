import io

import pytest

from admjax.cli._arguments import Play
from admjax.cli._play import play


@pytest.fixture
def played(monkeypatch, capsys):
    def played(lines, *arguments, status=0, **options):
        monkeypatch.setattr("sys.stdin", io.StringIO(lines) if isinstance(lines, str) else lines)
        assert play(Play(*arguments, **options)) == status
        return capsys.readouterr().out

    return played


def test_a_whole_episode_is_drawn_and_compared_with_the_best(played):
    out = played("N\nx\nN\n" + "e\n" * 11 + "S\nS\nS\n", "cliff_walking")
    assert "\n@ · · · · · · · · · · ■\nState 36 (3, 0)\n" in out
    assert "\n· · · · · · · · · · · @\nState 47 (3, 11)\n" in out
    assert "There is no action 'x'" in out
    assert out.endswith(
        "The episode ended after 15 steps.\nYour return is -15.\n"
        "From your start, the best policy expects -13.\n"
    )


@pytest.mark.thorough
def test_stopping_early_compares_with_as_many_steps(played):
    out = played("0\n0\n0\n", "headline_bandit", steps=2, seed=1)
    assert out.endswith("the best policy expects 1.1 in 2 steps.\n")
    assert played("0\n0\n", "headline_bandit", seed=1).count("Reward 1") == out.count("Reward 1")


def test_the_end_of_input_and_an_interrupt_stop_the_episode(played):
    class Interrupting(io.StringIO):
        def readline(self):
            raise KeyboardInterrupt

    assert played("", "cliff_walking").endswith("You stopped after 0 steps.\n")
    assert played(Interrupting(), "cliff_walking", status=130).endswith("after 0 steps.\n")


def test_a_hidden_state_is_not_shown_and_has_no_known_optimum(played):
    out = played("idle\n5\n", "field_visit", ("horizon=2",))
    assert out.count("Observation ") == 3
    assert out.endswith("ended after 2 steps.\nYour discounted return is 0.\n")


def test_2048_shows_tiles_and_not_exponents(played):
    out = played("", "game_2048", ("p_two=0",))
    board = out.split("Step 1\n")[1].split("Action")[0]
    assert sorted(board.split()) == ["4"] * 2 + ["·"] * 14


def test_a_placeholder_is_not_shown_as_the_first_observation(played):
    assert "Step 1\nNothing is observed yet.\n" in played("", "tiger")


@pytest.mark.thorough
def test_a_pomdp_is_compared_with_the_best_policy_that_sees_as_little(played):
    out = played("listen\n", "tiger")
    assert "Step 2\nObservation " in out
    assert out.endswith("the best policy expects -1 in 1 step.\n")


@pytest.mark.thorough
def test_stopping_early_is_not_compared_with_a_policy_that_gets_a_final_reward(played):
    out = played("0\n", "collision_avoidance", ("h_max=100", "rate_max=4"), steps=1)
    assert "after 1 step" in out and "best policy" not in out
