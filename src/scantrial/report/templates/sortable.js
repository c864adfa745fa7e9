"use strict";
// A click on a heading sorts the table by the `data-key` of that column's cells, and a second
// click reverses it. Ties keep the order that the page began with.
for (const table of document.querySelectorAll("table.sortable")) {
  const headings = [...table.tHead.rows[0].cells], rows = [...table.tBodies[0].rows];
  const collator = new Intl.Collator("en", {numeric: true});  // "scan 2" comes before "scan 10"
  headings.forEach((heading, column) => {
    const key = row => row.cells[column].dataset.key;
    const compare = "text" in heading.dataset ?
      (a, b) => collator.compare(key(a), key(b)) : (a, b) => key(a) - key(b);
    heading.onclick = () => {
      const reversed = {ascending: "descending", descending: "ascending"};
      const order = reversed[heading.getAttribute("aria-sort")] ?? heading.dataset.first;
      for (const other of headings) other.removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", order);
      const sign = order === "ascending" ? 1 : -1;
      table.tBodies[0].append(...[...rows].sort((a, b) => sign * compare(a, b)));
    };
  });
}
