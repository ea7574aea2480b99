import pytest
import tiny
import torch
from transformers import BertModel

from wiener_bert import convert_bert, make_bert_model, plot_head

TEXT = "the film was very good"


@pytest.mark.parametrize("family", tiny.TEXT_FAMILIES, ids=tiny.get_test_id)
def test_plot_head_shows_attention_and_matching_filters(family):
    model, tokenizer = tiny.build_model(tiny.get_model_class(family, "AutoModel")), tiny.make_tokenizer()
    probs = model(**tokenizer(TEXT, return_tensors="pt"), output_attentions=True).attentions[1][0, 2]
    figure = plot_head(model, tokenizer, TEXT, layer=1, head=2, pairs=[(4, 2), (4, 3)])
    (image,) = (image for axes in figure.axes for image in axes.images)
    torch.testing.assert_close(torch.tensor(image.get_array().data), probs)
    first_distance, second_distance = (
        sum(y**2 for y in axes.containers[0].markerline.get_ydata()) / 2 for axes in figure.axes if axes.containers
    )
    if family.model_type != "mpnet":  # MPNet adds a position bias to the logits.
        assert 8**0.5 * model.get_wiener_heads()[1].scale_gain[2].item() * float(
            second_distance - first_distance
        ) == pytest.approx((probs[4, 2] / probs[4, 3]).log().item(), abs=1e-4)


def test_plot_head_defaults_to_highest_and_lowest_attention_pairs():
    figure = plot_head(convert_bert(BertModel(tiny.make_stock_config())), tiny.make_tokenizer(), TEXT, 0, 0)
    highest_title, lowest_title = (axes.get_title() for axes in figure.axes if axes.containers)
    assert highest_title.split()[0] == lowest_title.split()[0] in TEXT.split()
    assert float(highest_title.split()[4][:-1]) > float(lowest_title.split()[4][:-1])


def test_plot_head_rejects_invalid_head_and_dot_product_model():
    with pytest.raises(ValueError, match="`head` must be an index from 0 to 1"):
        plot_head(make_bert_model(**tiny.SIZE), tiny.make_tokenizer(), TEXT, 0, 2)
    with pytest.raises(ValueError, match="Wiener metric"):
        plot_head(make_bert_model(None, **tiny.SIZE), tiny.make_tokenizer(), TEXT, 0, 0)
