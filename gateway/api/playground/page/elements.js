// Makes and finds the page's elements.
"use strict";

const byId = (id) => document.getElementById(id);

// Everything reaches the page through here or `append`, as text nodes and never as markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  for (const child of children.flat()) made.append(child);
  return made;
}

// For what a person or a model wrote, which may run from right to left.
const prose = (...what) => Object.assign(element(...what), { dir: "auto" });

const link = (text, onclick) => Object.assign(element("button", "link", text), { onclick });

function fitToText(box) {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + box.offsetHeight - box.clientHeight}px`;
}
