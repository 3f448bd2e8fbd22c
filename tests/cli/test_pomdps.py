import json
import signal
import threading

import pytest

import admjax as adm
from admjax.cli import main
from admjax.pomdps._search.meter import Meter


@pytest.fixture
def tiger(tmp_path):
    adm.save(path := tmp_path / "tiger.pomdp", adm.problems.tiger())
    return str(path)


def test_page(tiger, capsys):
    assert main(["solve", tiger, "--tol", "1e-7"]) == 0
    page = " ".join(capsys.readouterr().out.split())
    assert "2 states, 3 actions, 2 observations, gamma 0.95" in page
    assert "value 19.371368 at the start upper bound 19.371368" in page
    assert "first action listen" in page and "converged yes" in page
    assert "28.4028 -81.5972" in page


def test_json_with_a_horizon(tiger, capsys):
    assert main(["solve", tiger, "--horizon", "3", "--json"]) == 0
    fields = json.loads(capsys.readouterr().out)
    assert fields["value"] == pytest.approx(2.3098) and fields["converged"]
    assert fields["actions"][fields["policy"]["actions"][0]] == "listen"
    assert fields["history"]["lower"][-1] == fields["value"]


def test_an_undiscounted_model_needs_a_horizon(capsys):
    assert main(["solve", "machine_replacement"]) == 1
    assert "--horizon" in capsys.readouterr().err


def test_ctrl_c_prints_the_answer_so_far(tiger, capsys, monkeypatch, request):
    # As after importing Polars, the signal does not end a wait.
    signal.siginterrupt(signal.SIGINT, False)
    request.addfinalizer(lambda: signal.siginterrupt(signal.SIGINT, True))
    spend = Meter.spend

    def interrupt(self, work):
        if self.work > 1e7 and not self.stop.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert self.stop.wait(60)
        spend(self, work)

    monkeypatch.setattr(Meter, "spend", interrupt)
    assert main(["solve", tiger, "--json"]) == 0
    fields = json.loads(capsys.readouterr().out)
    assert not fields["converged"]
    assert fields["value"] < 19.371368 < fields["value"] + fields["error_bound"]
