// Joins the lists of select_boxes.cu into rows of image, class and box, and fills the rest with -1. A thread takes one
// place of one list, and the row of the same number if that is left over.
#include "common.cuh"

struct Params {
    i64* rows;
    const i64 *selected, *ends;  // the running sums of the lists' lengths
    i64 lists, classes, wanted;
};

KERNEL(256) {
    const Turn turn{cue};
    const i64 at = i64(blockIdx.x) * blockDim.x + threadIdx.x, list = at / p.wanted;
    const auto write = [&](i64 row, i64 image, i64 label, i64 box) {
        p.rows[3 * row] = image, p.rows[3 * row + 1] = label, p.rows[3 * row + 2] = box;
    };
    turn.begin();
    if (list >= p.lists) return;
    const i64 row = (list ? p.ends[list - 1] : 0) + at % p.wanted;
    if (row < p.ends[list]) write(row, list / p.classes, list % p.classes, p.selected[at]);
    if (at >= p.ends[p.lists - 1]) write(at, -1, -1, -1);
}
