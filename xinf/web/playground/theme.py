"""Points Gradio's theme at the colours in page.css, which are the console's."""

import gradio as gr

_COLOURS = {
    "var(--x-page)": "body_background_fill background_fill_secondary",
    "var(--x-card)": """background_fill_primary block_background_fill input_background_fill
        input_background_fill_focus button_secondary_background_fill panel_background_fill
        checkbox_label_background_fill checkbox_label_background_fill_selected
        block_label_background_fill""",
    "var(--x-hover)": """button_secondary_background_fill_hover color_accent_soft
        checkbox_label_background_fill_hover""",
    "var(--x-text)": """body_text_color block_title_text_color block_label_text_color
        button_secondary_text_color""",
    "var(--x-muted)": "body_text_color_subdued block_info_text_color input_placeholder_color",
    "var(--x-line)": """border_color_primary block_border_color input_border_color
        button_secondary_border_color border_color_accent_subdued""",
    "var(--x-accent)": """button_primary_background_fill button_primary_border_color slider_color
        input_border_color_focus checkbox_background_color_selected checkbox_border_color_selected
        checkbox_border_color_focus link_text_color loader_color border_color_accent""",
    "var(--x-accent-hover)": "button_primary_background_fill_hover",
    "var(--x-on-accent)": "button_primary_text_color button_primary_text_color_hover",
}


def theme() -> gr.themes.Base:
    colours = {
        name + scheme: colour
        for colour, names in _COLOURS.items()
        for name in names.split()
        for scheme in ("", "_dark")
    }
    base = gr.themes.Base(primary_hue="teal", secondary_hue="teal", font=[], font_mono=[])
    base.font, base.font_mono = "var(--x-font)", "var(--x-mono)"
    return base.set(
        **colours,
        color_accent="var(--x-accent)",
        block_radius="8px",
        input_radius="8px",
        button_medium_radius="8px",
        input_border_width="1px",
        button_border_width="1px",
        button_medium_text_weight="500",
        block_title_text_weight="500",
        chatbot_text_size="15px",
        block_shadow="none",
        layout_gap="12px",
    )
