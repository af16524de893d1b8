"""Which implementation and which schedule run a program, and which of its rewrites pay."""

from jaxscatter._backends.choose.cost import is_worth_a_grid
from jaxscatter._backends.choose.few_rows import (
    as_copy_of_rows,
    finds_last_by_sorting,
    gathers_first,
    has_few_updates,
    needs_small_table,
    overwrites_by_adding,
)
from jaxscatter._backends.choose.implementations import (
    implementation,
    may_be_a_kernel,
    why_no_kernel,
)
from jaxscatter._backends.choose.ladder import PARTITIONED, Choice, card_obstacle, longest_body, self_test_verdict
from jaxscatter._backends.choose.schedules import schedule
from jaxscatter._backends.choose.stock import (
    check_vmap_may_be_stock,
    leaves_to_vmap,
    matrix_obstacle,
    product_obstacle,
    vmap_obstacle,
)
from jaxscatter._backends.choose.writing import (
    adds_in_the_body,
    kernel_layout,
    needs_order,
    sums_by_row_programs,
    sums_by_whole_blocks,
    sums_exactly,
)

__all__ = [
    "PARTITIONED",
    "Choice",
    "adds_in_the_body",
    "as_copy_of_rows",
    "card_obstacle",
    "check_vmap_may_be_stock",
    "finds_last_by_sorting",
    "gathers_first",
    "has_few_updates",
    "implementation",
    "is_worth_a_grid",
    "kernel_layout",
    "leaves_to_vmap",
    "longest_body",
    "matrix_obstacle",
    "may_be_a_kernel",
    "needs_order",
    "needs_small_table",
    "overwrites_by_adding",
    "product_obstacle",
    "schedule",
    "self_test_verdict",
    "sums_by_row_programs",
    "sums_by_whole_blocks",
    "sums_exactly",
    "vmap_obstacle",
    "why_no_kernel",
]
