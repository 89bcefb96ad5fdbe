for (const header of document.querySelectorAll("table.sortable th")) {
  header.addEventListener("click", () => {
    const isNumeric = header.classList.contains("number");
    const before = header.getAttribute("aria-sort");
    const descending = before ? before === "ascending" : isNumeric;
    for (const other of header.parentNode.children) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", descending ? "descending" : "ascending");

    const body = header.closest("table").tBodies[0];
    const sign = descending ? -1 : 1;
    const compare = (rowA, rowB) => {
      const [a, b] = [rowA, rowB].map((row) => row.cells[header.cellIndex]);
      if (!isNumeric) return sign * a.textContent.localeCompare(b.textContent, undefined, { numeric: true });
      const [x, y] = [a, b].map((cell) => parseFloat(cell.dataset.value));
      // Cells with no number stay last in both directions.
      return isNaN(x) || isNaN(y) ? isNaN(x) - isNaN(y) : sign * (x - y);
    };
    body.append(...[...body.rows].sort(compare));
  });
}
