# awk -f header.awk HEADER PAGE: prints PAGE, with the header's declarations and their comments in
# place of the line @REFERENCE@. A comment that stands alone is a heading.

function escape(text) {
	gsub(/\\/, "\\\\e", text)
	gsub(/-/, "\\-", text)
	gsub(/\t/, "        ", text)
	gsub(/`/, "'", text)
	return "\\&" text
}

function flush() {
	if (code != "")
		reference = reference (reference ~ /\.SS [^\n]*\n$/ ? "" : ".PP\n") ".EX\n" code ".EE\n" \
			(words != "" ? ".RS 4\n" words ".RE\n" : "")
	else if (nblocks++ == 0)
		reference = reference words
	else if (words != "")
		reference = reference ".SS " substr(words, 3)
	code = words = ""
}

FNR != NR {
	if ($0 == "@REFERENCE@")
		printf "%s", reference
	else
		print
	next
}

!inside && /^(#|extern "C"|}$)/ { next }

!inside && /^$/ { flush(); next }

code == "" && (/^\/\*/ || /^ \*/) {
	sub(/^(\/\*| \*\/?) ?/, "")
	sub(/ ?\*\/$/, "")
	if (sub(/^- /, ""))
		words = words ".IP \\(bu 2\n"
	sub(/^ +/, "")
	if ($0 != "" && FNR > 1)
		words = words escape($0) "\n"
	next
}

{
	if (/{$/)
		inside = 1
	else if (/^}/)
		inside = 0
	code = code escape($0) "\n"
}
