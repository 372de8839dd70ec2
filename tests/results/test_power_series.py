from orchestrator.results.energy.power_series import PowerSeries


def test_energy_is_interpolated_linearly_and_clipped_to_the_window():
    series = PowerSeries()
    for at, watts in ((0, 100), (2, 300), (1, 999), (3, 300), (7, 100)):
        series.add_sample(at, "GPU-0", watts)

    assert series.integrate_joules(1, 5) == 250 + 300 + 2 * 250
    assert series.integrate_joules(0, 7) == 400 + 300 + 800
    assert [series.find_max_gap_s(*span) for span in ((1, 3), (1, 5), (-1, 5), (1, 8))] == [2, 4, None, None]
