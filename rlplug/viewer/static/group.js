// Scrolls to what the address names: the text that a search found, or else the turn that is coloured or was opened.
const query = new URLSearchParams(location.search);
const named = document.querySelector(`.turn[data-turn="${Number(query.get("coloured") ?? query.get("turn") ?? 0)}"]`);
const mark = named?.querySelector("mark") ?? document.querySelector("mark");
const list = document.querySelector(".list");
const openRow = list.querySelector("[aria-current]");

if (openRow.offsetTop + openRow.offsetHeight > list.clientHeight) list.scrollTop = openRow.offsetTop - list.clientHeight / 2;
if (mark) mark.scrollIntoView({ block: "center" });
else if (query.has("coloured") && named.getBoundingClientRect().top > innerHeight * 0.75) named.scrollIntoView();
