import fuzz


def test_seeded_damage_gives_a_published_state_or_an_error(tmp_path, is_thorough):
    seeds = range(60 if is_thorough else 30)
    results = list(fuzz.outcomes(fuzz.TARGETS["logs"](tmp_path), seeds))
    assert [(seed, problem) for seed, _, problem in results if problem] == []
    assert {outcome for _, outcome, _ in results} == {"served", "refused", "found by audit"}
