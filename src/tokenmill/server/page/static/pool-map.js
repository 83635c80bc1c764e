// The KV pool as rows of squares, each filled from below by its held and then its cached blocks.

const COLUMNS = 40;
const SIDE = 0.84; // Squares start one unit apart, so the rest is the gap between them.
const MIN_SHARE = 0.25; // One block among hundreds must still show.

/** Fills the `.free`, `.cached` and `.held` paths of `svg`, which lie in that order. */
export function drawPool(svg, { held, cached, free, map }) {
  const numBlocks = held + cached + free;
  const numCells = Math.ceil(numBlocks / map.blocks_per_cell);
  const paths = { free: "", cached: "", held: "" };
  for (let cell = 0; cell < numCells; cell++) {
    const size = Math.min(map.blocks_per_cell, numBlocks - cell * map.blocks_per_cell);
    const [numHeld, numCached] = [map.held[cell] ?? 0, map.cached[cell] ?? 0];
    paths.free += square(cell, 1);
    if (numCached) paths.cached += square(cell, (numHeld + numCached) / size);
    if (numHeld) paths.held += square(cell, numHeld / size);
  }
  const gap = 1 - SIDE;
  svg.setAttribute("viewBox", `0 0 ${COLUMNS - gap} ${Math.ceil(numCells / COLUMNS) - gap}`);
  for (const [state, path] of Object.entries(paths)) {
    svg.querySelector(`.${state}`).setAttribute("d", path);
  }
}

function square(cell, share) {
  const [left, bottom] = [cell % COLUMNS, Math.floor(cell / COLUMNS) + SIDE];
  return `M${left} ${bottom}h${SIDE}v${-SIDE * Math.max(share, MIN_SHARE)}h${-SIDE}z`;
}
