from hypothesis import given
from hypothesis import strategies as st

from crossbeam.synthesis import decimal_operations

INTEGERS = st.integers(-(10**9), 10**9)


@given(INTEGERS)
def test_format_number_matches_python_formatting(number):
    assert decimal_operations.format_number(f"${number:,} in all", "#,##0.00") == f"{number:,.2f}"


@given(INTEGERS)
def test_rounding_matches_integer_arithmetic(number):
    assert decimal_operations.round_down(str(number), "25") == str(number // 25 * 25)
    assert decimal_operations.round_up(str(number), "25") == str(-(-number // 25) * 25)
    magnitude = abs(number)
    assert decimal_operations.round_half_up(str(magnitude), "10") == str((magnitude + 5) // 10 * 10)


@given(INTEGERS)
def test_remainder_has_the_sign_of_the_divisor(number):
    compute_remainder = decimal_operations.make_text_operation(decimal_operations.compute_remainder)
    assert compute_remainder(str(number), "60") == str(number % 60)


@given(st.lists(st.decimals(-(10**6), 10**6, places=3), min_size=2, max_size=2, unique=True))
def test_threshold_separates_its_bounds(bounds):
    low, high = sorted(bounds)
    threshold = decimal_operations.choose_threshold(low, high)
    assert low < decimal_operations.parse_number(threshold) <= high
