// Shows one mistake at a time, and steps through the list of the arm from which it was picked.
const viewer = document.getElementById("viewer");
let current = document.querySelector(".mistakes button");

const listCases = () => [...current.closest(".mistakes").querySelectorAll("button")];

function show(button) {
  current.removeAttribute("aria-current");
  current = button;
  current.setAttribute("aria-current", "true");
  for (const figure of viewer.querySelectorAll("figure")) figure.hidden = figure.id !== button.value;
  const cases = listCases();
  const arm = button.closest(".mistakes").dataset.arm;
  document.getElementById("position").value = `${arm}: picture ${cases.indexOf(button) + 1} of ${cases.length}`;
}

function step(by) {
  const cases = listCases();
  show(cases.at((cases.indexOf(current) + by) % cases.length));
}

document.getElementById("previous").addEventListener("click", () => step(-1));
document.getElementById("next").addEventListener("click", () => step(1));
viewer.addEventListener("keydown", (event) => {
  const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (by) step(by);
});
for (const button of document.querySelectorAll(".mistakes button")) {
  button.addEventListener("click", () => {
    show(button);
    viewer.focus({ preventScroll: true });
    viewer.scrollIntoView({ block: "nearest" });
  });
}
show(current);
